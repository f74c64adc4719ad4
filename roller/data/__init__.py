"""Tensors as they are stored: layouts, quantisation and files."""

from roller.data.files import load, save
from roller.data.packed import Packed
from roller.data.quantizing import dequantize, quantize
from roller.data.swizzle import as_packed, in_layout, preSwizzle

__all__ = ["Packed", "as_packed", "dequantize", "in_layout", "load", "preSwizzle", "quantize", "save"]

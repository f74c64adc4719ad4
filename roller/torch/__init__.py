"""PyTorch: a linear layer with MX weights. Importing this registers the custom ops behind `torch.compile`."""

from roller.torch.layer import MXLinear
from roller.torch.product import can_trace, traced_matmul, traced_transpose

__all__ = ["MXLinear", "can_trace", "traced_matmul", "traced_transpose"]

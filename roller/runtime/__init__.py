"""Runs compiled kernels: on AMD GPUs, on NVIDIA GPUs, or on the emulator."""

from roller.runtime.devices import default_target, gpus
from roller.runtime.gpu import DeviceError, Gpu

__all__ = ["DeviceError", "Gpu", "default_target", "gpus"]

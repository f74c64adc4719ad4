"""A process in which torch's CPU tensors pose as CUDA ones, and the stand-in driver interprets what is launched.

All of `roller.runtime` runs as it would on a GPU.
"""

from types import SimpleNamespace

import numpy as np

from roller.lowering.variant import Pointer, TensorMap
from roller.runtime.cuda import CudaGpu
from tests.ptx.launch import run_launch
from tests.runtime import stand_in

_PAGE = 4096  # NumPy takes no array at address 0


class _OwnMemory:
    def items(self, addresses, size, alignment=0):
        assert not (addresses % (alignment or size)).any()
        assert (addresses >= _PAGE).all()
        everything = {"data": (_PAGE, False), "shape": (2**48 // size,), "typestr": f"<u{size}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=everything)), (addresses - _PAGE) // size


class InterpretingCuda(stand_in.Cuda):
    def __init__(self, folder):
        super().__init__(folder)
        self.kernels, self.on_host = {}, set()  # by the address of their parameters; addresses of tensors
        self.after_launch = lambda: None

    def run(self, function, sizes, stream, parameters, attributes):
        super().run(function, sizes, stream, parameters, attributes)
        binary, launch = self.kernels[parameters]
        arguments = []
        for argument, place in zip(
            launch.arguments, stand_in.get(parameters, "P" * len(launch.arguments)), strict=True
        ):
            is_wide = isinstance(argument, Pointer | TensorMap) or getattr(argument, "bits", 32) == 64
            (word,) = stand_in.get(place, "Q" if is_wide else "I")
            arguments.append((argument, word) if isinstance(argument, TensorMap) else word)
        with np.errstate(all="ignore"):
            run_launch(binary.assembly, launch, _OwnMemory(), arguments)
        self.after_launch()


def start(folder):
    """Returns torch and the driver. This process is good for nothing else afterwards."""
    import torch
    import torch._dynamo

    torch.cuda.is_available = lambda: False
    driver, submitter = InterpretingCuda(folder), CudaGpu.submitter

    def noting(gpu, binary, launch, parameters):
        driver.kernels[parameters] = binary, launch
        return submitter(gpu, binary, launch, parameters)

    CudaGpu.submitter = noting
    torch.Tensor.is_cuda = property(lambda x: x.data_ptr() not in driver.on_host)
    torch.Tensor.is_cpu = property(lambda x: not x.is_cuda)
    torch.Tensor.get_device = lambda x: 0 if x.is_cuda else -1
    torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice = lambda _: 0, lambda: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype
    )
    return torch, driver

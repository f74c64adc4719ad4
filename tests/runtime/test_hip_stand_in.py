"""The real hip-python, end to end: what reaches libamdhip64 is what gives the right result on the emulator."""

import ctypes
import gc
import os
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import roller
from roller import cache
from roller.ops import Command, Scratch, T_Store_Tiled, Tensor
from roller.runtime import DeviceError, dlpack
from roller.runtime.scratch import scratch_of
from roller.testing import assert_close, make_inputs
from tests.graph.graphs import gemm, mx_gemm
from tests.runtime import stand_in

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to build the stand-in")
SIZES = {"M": 33, "N": 40, "K": 96}


def start(folder, *targets):
    driver, assemble = stand_in.Hip(folder, *targets), cache.assemble

    def noting(*arguments, **options):
        binary = assemble(*arguments, **options)
        driver.listings[binary.code_object] = binary.assembly
        return binary

    cache.assemble = noting
    return driver


class OnGpu:
    """An array in the stand-in's memory, of a library that Roller knows only through DLPack."""

    def __init__(self, driver, host, device=0):
        self.driver, self.host, self.device = driver, host, device

    @classmethod
    def upload(cls, driver, values, device=0):
        memory = driver.blocks[driver.allocate(values.nbytes)].view(values.dtype)
        host = memory.reshape(values.shape, order="F" if np.isfortran(values) else "C")
        host[...] = values
        return cls(driver, host, device)

    def __getitem__(self, key):
        return OnGpu(self.driver, self.host[key], self.device)

    def __dlpack_device__(self):
        return 10, self.device

    def __dlpack__(self, stream):
        capsule = self.host.__dlpack__()
        ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p
        address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
        dlpack.DLTensor.from_address(address).device_type = 10
        return capsule

    def __array_namespace__(self):
        return SimpleNamespace(full=lambda *x, dtype, device: OnGpu.upload(self.driver, np.full(*x, dtype), device))


def host_arrays(folder):
    driver = start(folder, "gfx950", "gfx1250")
    cmd, inputs = mx_gemm(), make_inputs(mx_gemm(), SIZES)
    stored = inputs | {name: roller.preSwizzle(inputs[name], cmd.layout(name)) for name in ("B", "scaleB")}
    program = roller.compile(cmd, sizes=SIZES)
    program.guard_bytes = 256
    assert program.device == "gfx950 (Stand-in Instinct)"
    assert_close(program(**stored), cmd, inputs)
    launch, planned = driver.launches[-1], program.variant.schedule(program.described_call).launches[-1]
    assert launch.image == program.code_object
    assert (launch.grid, launch.block) == ((planned.workgroups, 1, 1), (planned.threads, 1, 1))
    assert launch.shared_bytes == planned.dynamic_shared_bytes
    assert program.time(**stored) > 0
    scratch_of(roller.gpus()[0]).release()
    assert not driver.blocks

    for name, status, words in (("MemAllocAsync", 2, "hipErrorOutOfMemory"), ("ModuleLaunchKernel", 719, "Failure")):
        driver.failures[name] = status
        with pytest.raises(DeviceError, match=f"failed on GPU 0, gfx950.*{words}, said the stand-in"):
            program(**stored)
    scratch_of(roller.gpus()[0]).release()
    assert not driver.blocks

    inputs = make_inputs(cmd := gemm("fp16"), {"M": 128, "N": 64, "K": 64})
    clustered = roller.compile(cmd, "gfx1250", mac_m=64, mac_n=64, workgroup_cluster_size_x=2)
    assert_close(clustered(**inputs), cmd, inputs)
    assert driver.launches[-1].attributes == {4: (2, 1, 1)}
    assert driver.current == 0


def device_arrays(folder):
    driver, cmd = start(folder, "gfx950", "gfx942"), gemm("fp16")
    program = roller.compile(cmd, split_k=2)

    def uploaded(seed):
        inputs = make_inputs(cmd, SIZES | {"K": 512}, seed)
        inputs["B"] = np.asfortranarray(inputs["B"])
        return inputs, inputs | {name: OnGpu.upload(driver, inputs[name]) for name in "ABC"}

    for seed, stream in enumerate((None, None, 0x51)):  # all but the first replay a plan with other addresses
        inputs, arguments = uploaded(seed)
        assert_close(program(**arguments, stream=stream).host, cmd, inputs)
        assert driver.launches[-1].stream == (stream or 0)
    assert_close(program(**arguments | {"A": inputs["A"]}).host, cmd, inputs)
    assert_close(
        roller.matmul(*map(arguments.get, "AB"), c=arguments["C"], beta=1).host, cmd, inputs | {"alpha": 1, "beta": 1}
    )

    frame = OnGpu.upload(driver, np.zeros((40, 64), np.float32))
    program(**arguments, D=frame[1:34, 3:43])
    assert_close(frame.host[1:34, 3:43], cmd, inputs)
    program(**arguments | {"C": frame[:33, :40], "D": OnGpu.upload(driver, frame.host)[4:37, :40]})
    for change, complaint in (
        ({"C": frame[:33, :40], "D": frame[4:37, :40]}, "overlaps C"),  # the signature of the call before
        ({"B": OnGpu.upload(driver, np.ascontiguousarray(inputs["B"]))}, "B has .* but is declared column-major"),
        ({"C": OnGpu.upload(driver, inputs["C"].astype(np.float16))}, "C is declared fp32, but .* float16"),
        ({"C": OnGpu.upload(driver, inputs["C"], device=1)}, "move them to one GPU"),
        ({"C": None}, "missing input 'C'"),
        ({"alpha": arguments["C"][0, :1]}, "is on a GPU"),
    ):
        with pytest.raises(roller.RollerError, match=complaint):
            program(**arguments | change)

    driver.execute, driver.launches = lambda *_: None, SimpleNamespace(append=id)
    arguments["D"] = frame[:33, :40]
    program(**arguments)
    blocks = len(driver.blocks)
    tracemalloc.start()
    for _ in range(500):
        program(**arguments)
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < 15_000  # less than a small object for each launch
    assert len(driver.blocks) == blocks


def callers_scratch(folder):
    driver, cmd = start(folder, "gfx950"), Command()
    cmd.add(Scratch("sums")), cmd.add(Scratch("flags", "zeroed_before_and_after"))
    cmd.add(T_Store_Tiled(cmd.add(Tensor("A", "fp16")) @ cmd.add(Tensor("B", "fp16")), cmd.add(Tensor("D"))))
    program, inputs = roller.compile(cmd, split_k=2), make_inputs(cmd, SIZES | {"K": 512})
    sizes = program.scratch_bytes(**inputs)
    scratch = {name: OnGpu.upload(driver, np.zeros(size, np.uint8)) for name, size in sizes.items()}
    assert_close(program(**inputs, **scratch).host, cmd, inputs)
    assert scratch["sums"].host.any()
    assert not scratch["flags"].host.any()
    assert scratch_of(roller.gpus()[0]).held_bytes == 0
    with pytest.raises(roller.RollerError, match=f"needs {sizes['sums']}"):
        program(**inputs, sums=scratch["sums"][:256])
    roomy = OnGpu.upload(driver, np.zeros(sizes["sums"] + 16, np.uint8))
    assert_close(program(**inputs, sums=roomy[16:]).host, cmd, inputs)
    with pytest.raises(roller.RollerError, match="aligned to 16"):
        program(**inputs, sums=roomy[8:])


def parameters_of_a_planned_call(folder):
    driver = start(folder, "gfx950")
    a = OnGpu.upload(driver, np.ones((16, 16), np.float16))
    assert (roller.matmul(a, a, split_k=1).host == 16).all()
    with pytest.raises(roller.RollerError, match="split_k must be a whole number"):
        roller.matmul(a, a, split_k=True)


def tuning(folder):
    os.environ["ROLLER_CACHE_DIR"] = str(folder)
    driver, cmd = start(folder, "gfx950"), gemm("fp16")
    inputs = make_inputs(cmd, SIZES)
    arguments = inputs | {name: OnGpu.upload(driver, inputs[name]) for name in "AC"}
    arguments["B"] = OnGpu.upload(driver, np.asfortranarray(inputs["B"]))
    program = roller.compile(cmd)
    program(**arguments)
    before = driver.launches[-1].image
    roller.compile(cmd, sizes=SIZES, mac_m=128).code_object  # noqa: B018 (the stand-in notes its listing)
    roller.tune(cmd, sizes=SIZES, space={"mac_m": [128]}, measure=lambda p, _: -len(p.given_parameters.given))
    program(**arguments)
    assert driver.launches[-1].image != before


@pytest.mark.parametrize(
    "scenario", ["host_arrays", "device_arrays", "callers_scratch", "parameters_of_a_planned_call", "tuning"]
)
def test_through_hip(scenario, tmp_path):
    pytest.importorskip("rocm.bindings")
    stand_in.run_alone("tests.runtime.test_hip_stand_in", scenario, tmp_path)

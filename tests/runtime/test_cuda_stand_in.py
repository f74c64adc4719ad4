"""What reaches the NVIDIA driver through the real cuda-bindings."""

import shutil
import struct

import pytest

from roller.lowering import toolchain
from roller.lowering.variant import Integer, Launch, Pointer, ScalarBits, Schedule, Temporary, TensorMap
from roller.runtime import DeviceError, gpus, replays
from roller.runtime.launcher import Launcher
from roller.runtime.scratch import scratch_of
from tests.runtime import stand_in

ARGUMENTS = (
    TensorMap("A", 2, (96, 40), (256,), (64, 8), 128),
    Pointer("D"),
    Pointer("left out"),
    ScalarBits("alpha"),
    Integer(2**33 + 5, 64),
    Pointer("sums"),
    Pointer("flags"),
)
SCHEDULE = Schedule(
    (
        Launch("first", ARGUMENTS, 0, 32),
        Launch("first", ARGUMENTS, 6, 384, dynamic_shared_bytes=200_000, cluster=2, overlaps_previous=True),
    ),
    (Temporary("other", 100), Temporary("sums", 1000), Temporary("flags", 8, zeroed=True)),
)


def start(folder):
    driver = stand_in.Cuda(folder)
    driver.parameter_sizes["first"] = (128, 8, 8, 4, 8, 8, 8)
    (gpu,) = gpus("nvidia")
    return driver, gpu, toolchain.assemble("define ptx_kernel void @first() { ret void }", "first", "sm_90a")


def drive(folder):
    driver, gpu, binary = start(folder)
    assert (str(gpu), gpu.units) == ("sm_90a (Stand-in H100)", 132)
    launcher = Launcher(gpu, [binary, binary], SCHEDULE, ["alpha", "A", "D"], {})

    def launch(words, stream):
        launcher(words, stream)
        assert driver.launches[-1].stream == stream
        tensor_map, *rest = driver.launches[-1].arguments
        return (*struct.unpack_from("QQ", tensor_map), *(int.from_bytes(raw, "little") for raw in rest))

    *passed, sums, flags = launch([77, 0x7F00_0000_1000, 0x7F00_0000_2000], 0)
    assert passed == [0x7F00_0000_1000, 2**21 - 1, 0x7F00_0000_2000, 0, 77, 2**33 + 5]
    (only,) = driver.launches
    assert only.image == binary.code_object
    assert (only.grid, only.block, only.shared_bytes) == ((6, 1, 1), (384, 1, 1), 200_000)
    assert only.attributes == {4: (2, 1, 1), 6: (1, 0, 0)}
    assert driver.tensor_maps == [(1, (96, 40), (256,), (64, 8), 0, 3, 3, 0)]
    assert driver.bytes_at(sums - 256, 1256).size
    assert not driver.bytes_at(flags, 8).any()

    words = [78, 0x3000, 0x4000]
    assert launch(words, 0) == (0x3000, 2**21 - 1, 0x4000, 0, 78, 2**33 + 5, sums, flags)
    side = 0x7F12_3456_7890
    scratches = [(sums, flags), launch(words, side)[-2:]]
    for _ in range(2):
        driver.begin_capture(side)
        scratches.append(launch(words, side)[-2:])
        assert launch(words, side)[-2:] == scratches[-1]
        assert driver.fills[-1] == (scratches[-1][1], side)
        del driver.captures[side]
    assert len({address for pair in scratches for address in pair}) == 8
    assert launch(words, side)[-2:] == scratches[1]

    driver.destroy_graph(1)
    driver.begin_capture(side)
    assert launch(words, side)[-2:] == scratches[2]
    del driver.captures[side]
    scratch_of(gpu).release()
    assert len(driver.blocks) == 4  # two graphs live
    assert driver.mode == 0

    driver.current = 0xBEEF
    driver.failures["LaunchKernelEx"] = 701
    with pytest.raises(DeviceError, match=r"launching first .* CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, said the stand-in"):
        launch(words, 0)
    assert driver.current == 0xBEEF


def repeat(folder):
    driver, gpu, binary = start(folder)
    twice = Schedule((Launch("first", ARGUMENTS, 5, 64), SCHEDULE.launches[1]), SCHEDULE.temporaries)
    launcher, side = Launcher(gpu, [binary, binary], twice, ["alpha", "A", "D"], {}), 0x7000

    def run(words, stream):
        """Whether a graph was launched, and the kernels that ran on the stream."""
        driver.launches.clear(), driver.replayed.clear()
        launcher(list(words), stream)
        ran = [each for each in driver.launches if each.stream == stream]
        ran += [each for graph, on in driver.replayed if on == stream for each in driver.recorded[graph]]
        return bool(driver.replayed), [vars(each) | {"stream": stream} for each in ran]

    def settle(words, stream):
        first, *rest = (run(words, stream) for _ in range(replays.CALLS_BEFORE_GRAPH))
        assert (first[0], len(first[1])) == (False, 2)
        assert all(each == first for each in rest)
        return first[1]

    calls = [((7, 0x1000, 0x2000), 0), ((8, 0x1000, 0x2000), 0), ((7, 0x3000, 0x2000), 0), ((7, 0x1000, 0x2000), side)]
    kernels = [settle(*call) for call in calls]
    assert [run(*call) for call in calls] == [(True, each) for each in kernels]

    driver.begin_capture(side)
    assert not run(*calls[3])[0]
    del driver.captures[side]

    larger = Schedule(twice.launches, (Temporary("sums", 10**6), Temporary("flags", 8, zeroed=True)))
    Launcher(gpu, [binary, binary], larger, ["alpha", "A", "D"], {})([7, 0x1000, 0x2000], 0)
    assert settle(*calls[0]) != kernels[0]  # the scratch has moved

    driver.failures["GraphInstantiateWithFlags"] = stand_in.OUT_OF_MEMORY
    assert (False, settle((9, 0x1000, 0x2000), 0)) == run((9, 0x1000, 0x2000), 0)

    replays.MOST_CALLS = 6
    for alpha in range(10, 20):
        assert (True, settle((alpha, 0x1000, 0x2000), 0)) == run((alpha, 0x1000, 0x2000), 0)
        assert len(driver.executables) <= 6
    assert (driver.mode, driver.captures) == (0, {})


def persist(folder):
    driver, gpu, binary = start(folder)
    launcher = Launcher(gpu, [binary, binary], Schedule(SCHEDULE.launches[1:] * 2, SCHEDULE.temporaries), ["A"], {})
    replays.MOST_CALLS = 8

    def held(turns):
        for turn in turns:  # each address recurs for long enough to get a graph
            launcher([0x1000 + turn // 100 * 16], 0)
            driver.launches.clear(), driver.replayed.clear()
        return len(driver.blocks), len(driver.executables), len(replays.replays_of(gpu).ready)

    assert held(range(800)) == held(range(800, 8000))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to build the stand-in")
@pytest.mark.parametrize(
    "function", ["drive", "repeat", "persist"], ids=["tensor maps and scratch", "graphs of repeated calls", "no leaks"]
)
def test_launches(tmp_path, function):
    pytest.importorskip("cuda.bindings")
    stand_in.run_alone("tests.runtime.test_cuda_stand_in", function, tmp_path)

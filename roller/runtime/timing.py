"""How long a call's kernels take on a GPU."""

import contextlib
import statistics
from collections.abc import Callable

from roller.runtime.gpu import Gpu
from roller.runtime.launcher import Launcher
from roller.runtime.staging import Outputs, uploaded

_BEYOND_CACHES = 512 << 20  # bytes; the largest last-level cache of a supported GPU is half of it
_MOST_COPIES = 32
_LEAST_CALLS = 4  # in a graph, so that its own launch counts for little
_LONG_CALL_BYTES = 1 << 30  # moving these takes a hundred times as long as that launch
_REPLAYS = 9
_NON_BLOCKING = 1


def seconds_per_call(launcher: Callable[[list[str]], Launcher], gpu: Gpu, outputs: Outputs) -> float:
    """The median over replays of a graph of calls, which take turns among copies of the host's tensors.

    So neither the host's speed nor a cache that is warm with the same weights counts.
    """
    size = sum(operand.footprint.span for operand in outputs.operands.values())
    copies = min(-(-_BEYOND_CACHES // max(size, 1)), _MOST_COPIES)
    with gpu.current(), contextlib.ExitStack() as stack:

        def made(kind: str, handle: object) -> object:
            stack.callback(gpu.call, f"{kind}Destroy", handle)
            return handle

        stream = int(gpu.call("StreamCreate", _NON_BLOCKING))
        made("Stream", stream)
        sets = [stack.enter_context(uploaded(gpu, outputs, stream)) | outputs.binding.scalars for _ in range(copies)]
        launch, calls = launcher(list(sets[0])), 1 if size > _LONG_CALL_BYTES else max(copies, _LEAST_CALLS)
        gpu.call("StreamBeginCapture", stream, gpu.relaxed_capture)
        try:
            for index in range(calls):
                launch(list(sets[index % copies].values()), stream)
        finally:
            graph = made("Graph", gpu.call("StreamEndCapture", stream))
        executable = made("GraphExec", gpu.call("GraphInstantiate", graph, 0))
        events = [made("Event", gpu.call("EventCreate", 0)) for _ in range(_REPLAYS + 1)]
        for event in events:  # the first replay warms up
            gpu.call("GraphLaunch", executable, stream)
            gpu.call("EventRecord", event, stream)
        gpu.call("StreamSynchronize", stream)
        milliseconds: list[float] = [gpu.call("EventElapsedTime", *events[i : i + 2]) for i in range(_REPLAYS)]
    return statistics.median(milliseconds) / calls / 1000

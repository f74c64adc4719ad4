"""Repeats the K loop's body `unroll_k` times. A loop of single steps does those that are left over."""

from dataclasses import replace

from roller.lowering.control import Body, Let, Loop, substitute
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import maximum


def unroll(kernel: KernelGraph) -> KernelGraph:
    times = kernel.parameters.number("unroll_k")
    if times == 1:
        return kernel

    def unrolled(loop: Loop) -> Body:
        steps = [substitute(loop.body, {"k.tile": loop.variable + i}) for i in range(times)]
        if times % kernel.parameters.number("stages") == 0:  # each trip starts in the first stage
            steps = [
                substitute((x for x in step if not isinstance(x, Let)), {"k.step": i}) for i, step in enumerate(steps)
            ]
        left_over = maximum(loop.stop - loop.start, 0) % times
        stop = loop.stop - left_over
        main = replace(loop, stop=stop, step=times, body=tuple(node for step in steps for node in step))
        return (main,) if left_over == 0 else (main, replace(loop, start=stop))

    return kernel.with_k_loop(unrolled)

"""Cuts each axis into macro tiles, and puts the work along k in a loop over its tiles."""

from dataclasses import replace

from roller.lowering.control import Combine, Compute, Copy, Loop, Multiply, Node, feeding
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import highest
from roller.ops.transforms import Join, Merge


def tile(kernel: KernelGraph) -> KernelGraph:
    kernel = kernel.edited()
    job = kernel.job
    kernel.declare("b", job.groups[1] if job.groups else job.size("b"))
    for axis in "mnk":
        spare = kernel.cluster(axis) - 1  # a cluster's last workgroups may lie past the last tile
        kernel.declare(f"{axis}.tile", highest(kernel.tiles(axis)) + spare)
        if job.groups and axis == "m":
            kernel.declare("m.start", highest(job.size("m")) + 1)
            kernel.coordinates.connect(Join((1, kernel.tile("m"), 1)), ("m.start", "m.tile", "m.local"), "m")
        else:
            merge = Merge((kernel.tiles(axis), kernel.tile(axis)))
            kernel.coordinates.connect(merge, (f"{axis}.tile", f"{axis}.local"), [axis])
    return _loop_over_k(kernel) if "k" in dict(job.sizes) else kernel


def _loop_over_k(kernel: KernelGraph) -> KernelGraph:
    varying: set[str] = set()
    starts: list[Node] = []
    inside: list[Node] = []
    outside: list[Node] = []
    for node in kernel.body:
        match node:
            case Multiply():
                starts.append(Compute(node.result, "zero"))
                inside.append(replace(node, overwrites=False))
                if kernel.parameters.number("workgroup_size_z") > 1:
                    outside.append(Combine(node.result, "add", node.result, "k", kernel.tile("k")))
            case Combine(block=0):
                partial, own = (replace(node.result, name=f"{node.result}.{name}") for name in ("partial", "own"))
                whole = replace(node, block=kernel.tile("k"))
                starts.append(Compute(partial, "zero"))
                inside += [replace(whole, result=own, within_thread=True), Compute(partial, node.op, (partial, own))]
                outside.append(replace(whole, source=partial))
            case _:
                views = node.views if isinstance(node, Copy) else []
                along_k = any(kernel.coordinates.sources(view.dimension, "k") for view in views)
                if along_k or any(register.name in varying for register, _ in node.reads):
                    varying.update(register.name for register, _ in node.writes)
                    inside.append(node)
                else:
                    outside.append(node)
    needed = {register.name for node in inside for register, _ in node.reads}
    needed -= {register.name for node in starts for register, _ in node.writes}
    before, after = feeding(tuple(outside), lambda node: any(r.name in needed for r, _ in node.writes))
    loop = Loop(kernel.variables["k.tile"], 0, kernel.tiles("k"), tuple(inside))
    return replace(kernel, body=(*before, *starts, loop, *after))

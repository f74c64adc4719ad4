"""The K loop's loads, and the parameters that choose the path of each."""

from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import Copy, Node, Register, View, find
from roller.lowering.copies import PerLane, uses_buffer
from roller.lowering.fragments import Digits, digits, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.memory_order import copy_fragment, memory_order
from roller.lowering.passes.staging import shared_view
from roller.lowering.shared import Shared
from roller.ops.errors import RollerError


def loads_of(kernel: KernelGraph) -> list[Copy]:
    assert kernel.k_loop
    copies = find(kernel.k_loop.body, Copy)
    return [c for c in copies if isinstance(c.source, View) and c.source.is_global and not c.is_asynchronous]


def path_of(kernel: KernelGraph, load: Copy) -> tuple[str, str | None]:
    """The parameter that chooses a load's path, and its value."""
    order = memory_order(kernel, load.views[0])
    is_scale = load.frame.startswith("scale") or (kernel.tile("k") > 1 and digits("k", 2)[0] not in order)
    name = f"load_{'scale_' * is_scale}path_{load.frame[-1]}"
    return name, getattr(kernel.parameters, name)


def path_taken(copy: Copy) -> str:
    """For a vectorised Copy from or to a tensor: rocRoller's name for its path, and how it moves."""
    instruction, how = copy.instruction, copy.instruction.label if copy.instruction else "per lane"
    loads = copy.views[0].is_global and not isinstance(copy.source, Register)
    kind = "Buffer" if uses_buffer(copy) else "Global"
    if copy.is_asynchronous:
        name = (
            "VGPRToGlobalMemoryViaLDS" if not loads else "TDMToLDS" if isinstance(instruction, Box) else "BufferToLDS"
        )
    elif loads:
        name = f"{kind}To{'LDSVia' * copy.frame.endswith('.copy')}VGPR"
    else:
        name = f"VGPRToGlobalMemory{'ViaLDS' * (copy.frame != OUTPUT)}With{kind}"
    return f"{name} ({how})"


def refusal(kernel: KernelGraph, load: Copy, why: str, name: str = "") -> RollerError:
    """Of the parameter `name`, or else of the load's path."""
    name, tensor = name or path_of(kernel, load)[0], getattr(load.views[0].memory, "name", "")
    value = getattr(kernel.parameters, name)
    advice = f"leave {name} out, or give it another value where a preset sets it"
    return RollerError(f"{name}={value!r} cannot load {tensor!r} on {kernel.target.name}: {why}; {advice}")


def copying_threads(kernel: KernelGraph) -> int:
    return kernel.producer_waves * kernel.target.wave_size or kernel.threads


def k_first(order: Digits) -> Digits:
    return tuple(sorted(order, key=lambda digit: (digit.axis != "k", digit.weight)))


def add_passing_frame(kernel: KernelGraph, load: Copy, stored: Digits, staged: Digits) -> Register:
    """The registers through which a tile goes from its order in memory to that in shared memory."""
    assert isinstance(load.destination, Register)
    dtype, frame = load.destination.dtype, f"{load.destination}.copy"
    fragment = copy_fragment(
        [(stored, dtype), (staged, dtype)], stored, copying_threads(kernel), kernel.target.wave_size
    )
    idle = without(kernel.tile_digits(kernel.fragments[load.frame].axes), stored)
    kernel.add_frame(frame, replace(fragment, registers=fragment.registers + idle))
    return Register(f"{load.destination}.passing", dtype, frame)


def fill_through(kernel: KernelGraph, load: Copy, passing: Register, shared: Shared, path: str | None) -> list[Node]:
    fetch = Copy(load.source, passing, passing.frame, instruction=PerLane(flat=True) if is_flat(path) else None)
    return [fetch, Copy(passing, shared_view(kernel, shared), passing.frame)]


def is_flat(path: str | None) -> bool:
    return str(path).startswith("Global") or str(path).endswith("WithGlobal")

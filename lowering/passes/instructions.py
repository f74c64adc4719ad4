"""Chooses the matrix instruction, and with it the fragment of every frame."""

from dataclasses import replace

from roller.lowering.control import Combine, Copy, Multiply, Node, find, rewrite
from roller.lowering.copies import WIDEST_ACCESS, vector_values
from roller.lowering.fragments import REPLICA, Digits, Fragment, count, digits, leading, spread, without
from roller.lowering.kernel_graph import FACTOR, OUTPUT, KernelGraph
from roller.lowering.matching import instruction_of, waves_along
from roller.lowering.memory_order import SECTOR_BYTES, copy_fragment, memory_order, orders_of
from roller.lowering.passes.digit_order import packed_k_order, stored_lines
from roller.lowering.shared import Shared
from roller.ops.errors import RollerError

_EXCHANGED = 8  # results of a reduction that waves exchange at a time


def choose_instructions(kernel: KernelGraph) -> KernelGraph:
    kernel = kernel.edited(threads=kernel.parameters.threads)
    if kernel.job.products:
        _place_multiplies(kernel)
    else:
        kernel.add_frame(OUTPUT, _elementwise_fragment(kernel))
    return replace(kernel, body=rewrite(kernel.body, lambda node: _with_partners(kernel, node)))


def _place_multiplies(kernel: KernelGraph) -> None:
    parameters = kernel.parameters
    swapped = bool(parameters.swap_operands)
    frames = dict(zip("ab", "ba" if swapped else "ab", strict=True))
    frames |= {f"scale_{role}": f"scale_{frame}" for role, frame in frames.items()} | {"result": OUTPUT}
    instruction = instruction_of(kernel.job, kernel.target)
    k_order = _k_order(kernel, frames) if instruction.reads_shared else packed_k_order(kernel, instruction)
    lines = {} if instruction.reads_shared else stored_lines(kernel)
    axes = {"i": "n", "j": "m"} if swapped else {"i": "m", "j": "n"}
    instruction = instruction.placed(axes, dict(zip(digits("k", kernel.tile("k")), k_order, strict=True)) | lines)
    result = instruction.fragments["result"]
    waves = {axis: int(n) for axis, n in waves_along(parameters, kernel.target, instruction).items()}
    own = result.threads + result.registers
    dealt = {axis: _deal(without(kernel.tile_digits(axis), own), waves[axis], axis) for axis in "mn"}
    steps = k_order[len(digits("k", max(instruction.shape[2], instruction.promote_every))) :]
    wave_digits = dealt["m"] + dealt["n"] + _deal(steps, parameters.number("workgroup_size_z"), "k")
    used = {role for multiply in find(kernel.body, Multiply) for role in frames.values() if getattr(multiply, role, 0)}
    for role, fragment in instruction.fragments.items():
        if frames[role] in used | {OUTPUT}:
            along = (axes["i"], axes["j"]) if role == "result" else (axes["i" if role[-1] == "a" else "j"], "k")
            threads = tuple(d if d.axis in (*along, "k") else replace(d, axis=REPLICA) for d in wave_digits)
            tile = kernel.tile_digits(along[0]) + (k_order if along[1] == "k" else kernel.tile_digits(along[1]))
            if role.startswith("scale"):
                tile = without(tile, digits("k", instruction.block))
            repeats = without(tile, fragment.threads, fragment.registers, wave_digits)
            kernel.add_frame(frames[role], Fragment(fragment.threads + threads, fragment.registers + repeats))
    if kernel.job.products[0].factor:
        output = kernel.fragments[OUTPUT]
        kernel.add_frame(FACTOR, replace(output, registers=output.registers + without(k_order, output.threads)))

    def place(node: Node) -> list[Node] | None:
        if not isinstance(node, Multiply):
            return None
        operands = {role: getattr(node, frame) for role, frame in frames.items() if role != "result"}
        return [replace(node, instruction=instruction, **operands)]

    kernel.body = rewrite(kernel.body, place)


def _deal(free: Digits, waves: int, axis: str) -> Digits:
    """The top digits that count the waves along an axis."""
    dealt = spread(free[::-1], (), waves).threads
    if any(digit.axis == REPLICA for digit in dealt):
        raise RollerError(
            f"mac_{axis} holds {count(free)} matrix instructions, which {waves} waves (or groups of them) cannot share "
            f"evenly: change mac_{axis} or the workgroup size"
        )
    return tuple(sorted(dealt))


def _k_order(kernel: KernelGraph, frames: dict[str, str]) -> Digits:
    """The digits of k in the order that the instruction sees them. A sum may run in any order, so follow memory."""
    natural = kernel.tile_digits("k")
    product = kernel.job.products[0]
    views = (copy.views[0] for copy in find(kernel.body, Copy) if copy.frame == frames["b"])
    if getattr(product, frames["a"]).inputs and not product.factor:  # the rows are converted in registers
        stored, *others = {tuple(d for d in memory_order(kernel, view) if d.axis == "k") for view in views}
        if not others and [digit.extent for digit in stored] == [digit.extent for digit in natural]:
            return stored
    return natural


def _elementwise_fragment(kernel: KernelGraph) -> Fragment:
    copies = find(kernel.body, Copy)
    orders = orders_of(kernel, [copy for copy in copies if copy.when is None]) or orders_of(kernel, copies)
    combines = find(kernel.body, Combine)
    held = [digit for c in combines if c.op == "any" for digit in digits(c.axis, c.block)]
    reduced = [digit for c in combines for digit in digits(c.axis, c.block)]
    tile, lanes = kernel.tile_digits("nkm"), kernel.target.wave_size
    stores = orders_of(kernel, [copy for copy in copies if copy.views[0] is copy.destination])
    stored = max(stores, key=lambda order: count(order[0]) * order[1].bits)
    large = [order for order in orders if len(order[0]) == len(tile)]
    if kernel.k_loop:  # each further line that a thread holds is a further reduction across threads
        return copy_fragment(orders, tile, kernel.threads, lanes, held, reduced, widest=4)
    widest = max(write.place.memory.line_alignment for write in kernel.job.writes)
    if widest < WIDEST_ACCESS and not combines and all(order == stored[0] for order, _ in large):
        return copy_fragment(orders, tile, kernel.threads, lanes, followed=stored, widest=widest)
    if stored not in large:
        return copy_fragment(orders, tile, kernel.threads, lanes, held, reduced)
    # Scattered stores cost more than scattered loads, which the cache gathers. If both cannot be whole, follow the
    # loads: a later pass sends the stores through shared memory.
    fragment = copy_fragment(orders, tile, kernel.threads, lanes, held, reduced, stored)
    in_wave = fragment.registers + leading(fragment.threads, lanes)
    for order, dtype in large:
        least = min(4, 16 * dtype.bits // stored[1].bits)  # no more than one store's values
        word, sector = (leading(order, vector_values(dtype, size_bytes)) for size_bytes in (least, SECTOR_BYTES))
        if without(word, fragment.registers) or without(sector, in_wave):
            return copy_fragment(orders, tile, kernel.threads, lanes, held, reduced, (order, dtype))
    return fragment


def _with_partners(kernel: KernelGraph, node: Node) -> list[Node] | None:
    if not isinstance(node, Combine) or node.within_thread:
        return None
    if kernel.tile(node.axis) % node.block or node.block & (node.block - 1):
        raise RollerError(
            f"blocks of {node.block} must be a power of two that divides mac_{node.axis} = {kernel.tile(node.axis)}"
        )
    threads = kernel.fragments[node.result.frame].threads
    within = [i for i, digit in enumerate(threads) if digit.axis == node.axis and digit.weight < node.block]
    partners = tuple(count(threads[:i]) for i in within)
    exchange = None
    if partners and partners[-1] >= kernel.target.wave_size:
        exchange = Shared.flat(f"exchange_{node.result.dtype}", node.result.dtype, kernel.threads * _EXCHANGED)
    return [replace(node, partners=partners, exchange=exchange)]

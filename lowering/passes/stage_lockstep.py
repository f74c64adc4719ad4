"""Stages operands where every wave copies, reads and multiplies: each one's path, and its layout in shared memory."""

from dataclasses import replace
from itertools import product

from roller.lowering.control import Copy, Node, Register, View, rewrite
from roller.lowering.copies import WIDEST_ACCESS, LoadToShared, PerLane, TradedLoad, vector_values
from roller.lowering.fragments import REPLICA, Digits, count, digits, leading, spread
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.matching import instruction_of
from roller.lowering.memory_order import memory_order
from roller.lowering.parameters import AUTOMATIC, is_direct
from roller.lowering.passes import banks
from roller.lowering.passes.paths import add_passing_frame, fill_through, is_flat, k_first, loads_of, path_of, refusal
from roller.lowering.passes.resolve import resolve_copy
from roller.lowering.passes.staging import box_copy, match_box, shared_view
from roller.lowering.shared import Shared
from roller.ops.errors import RollerError
from roller.ops.transforms import Formula, Join, Split, invert

_FEW_ISSUES = 4  # of narrow loads to LDS, which are then no worse than the way through registers
_PADDED_RUNS = (64, 128, 256, 512, 1024)  # a box copy can pad after any of these
_PADS = (16, 32, 64)

Staged = tuple[Shared, list[Node]]  # a buffer, and the copies that fill it


def stage_in_lockstep(kernel: KernelGraph) -> KernelGraph:
    """Also completes the parameters with the paths that it chose."""
    operands = [_Operand(kernel, load) for load in loads_of(kernel) if load.frame in ("a", "b", "scale_a", "scale_b")]
    new: dict[int, list[Node]] = {}
    for operand in sorted(operands, key=lambda operand: operand.is_scale):
        if operand.is_scale and all("ViaVGPR" in str(other.path) for other in operands if not other.is_scale):
            operand.path = operand.path or "BufferToLDSViaVGPR"  # alone, they are not worth a longer ring
        new[id(operand.load)] = operand.copies()
    k_pack = kernel.parameters.k_pack
    if k_pack and not any(x.read_values >= vector_values(x.dtype, 8 * k_pack) for x in operands if not x.is_scale):
        raise RollerError(
            f"k_pack={k_pack} reads {64 * k_pack} bits along K from LDS, but no operand has that many there for each "
            "lane: choose a larger mac_k and a path through LDS, or leave k_pack out"
        )
    parameters = kernel.parameters.completed(**{operand.name: operand.path for operand in operands})
    body = rewrite(kernel.body, lambda node: new.get(id(node)))
    return replace(kernel, body=body, job=replace(kernel.job, parameters=parameters))


class _Operand:
    """One tensor's way from memory to the registers of a matrix instruction."""

    def __init__(self, kernel: KernelGraph, load: Copy) -> None:
        assert isinstance(load.destination, Register)
        self.kernel, self.load, self.register, self.dtype = kernel, load, load.destination, load.destination.dtype
        self.name, self.path = path_of(kernel, load)
        self.is_scale = "scale" in self.name
        self.order = memory_order(kernel, load.views[0])
        self.reader = self._reader()
        self.read_values = 0  # that a lane reads from LDS at once
        self.pad_name = f"pad_{load.frame[-1]}"
        self.pad = None if self.is_scale else getattr(kernel.parameters, self.pad_name)
        self.swizzle_mode = None if self.is_scale else kernel.parameters.lds_swizzle_mode

    def copies(self) -> list[Node]:
        if is_direct(self.path):
            self._check_scale_width(Shared("", self.dtype, self.order))
            flat = replace(self.reader or PerLane(), flat=True) if is_flat(self.path) else None
            return [replace(self.load, instruction=flat or self.reader)]
        shared, fill = self._staged()
        return [*fill, Copy(shared_view(self.kernel, shared), self.register, self.load.frame, None, self.reader)]

    def _reader(self) -> PerLane | None:
        """The instruction that fills the registers, where parameters ask for one."""
        kernel, parameters = self.kernel, self.kernel.parameters
        if not self.is_scale:
            return PerLane(size_bytes=8) if parameters.k_pack == 1 and not is_direct(self.path) else None
        if parameters.swizzle_scale is None or not self.load.frame.startswith("scale"):
            return None
        instruction = instruction_of(kernel.job, kernel.target)
        own = count(instruction.fragments["scale_a"].registers)
        if not parameters.swizzle_scale:
            return PerLane(size_bytes=own)
        axis = "m" if self.load.frame == "scale_a" else "n"
        lines, blocks = getattr(parameters, f"swizzle_{axis}") or 64, parameters.swizzle_k or 4
        spare = digits(axis, lines) + digits("k", blocks, instruction.block)[::-1]
        size_bytes = min(max(lines * blocks // kernel.target.wave_size, own), WIDEST_ACCESS)
        return TradedLoad(size_bytes=size_bytes, lane_bits=kernel.target.lane_swaps, spare=spare)

    def _read(self, shared: Shared) -> banks.Access:
        return banks.access(self.kernel, shared, self.load.frame, self.reader)

    def _check_scale_width(self, shared: Shared) -> None:
        if isinstance(self.reader, TradedLoad) and self._read(shared).values == 1:
            why = "a wave needs several scales of a swizzle tile, which lie side by side along K or are pre-swizzled"
            raise refusal(self.kernel, self.load, why, "swizzle_scale")

    def _staged(self) -> Staged:
        kernel, path = self.kernel, self.path
        shared = Shared(f"{self.register}.tile", self.dtype, self.order)
        read = self._read(shared)
        self._check_scale_width(shared)
        if path not in ("BufferToLDS", "TDMToLDS") and not self._reads_well(read):
            turned = replace(shared, order=k_first(self.order))
            if (wider := self._read(turned)).values > read.values:
                shared, read = turned, wider
        self.read_values = read.values
        staged = None
        if path == "TDMToLDS":
            staged = self._by_box(shared, read)
        elif path == "BufferToLDS" or (path is None and shared.order == self.order):
            staged = self._by_load_to_shared(shared, read)
        if staged:
            self.path = path or "BufferToLDS"
            return staged
        if path in ("BufferToLDS", "TDMToLDS"):
            raise refusal(kernel, self.load, "no such instruction fits its type, layout, padding, alignment and sizes")
        self.path = path or "BufferToLDSViaVGPR"
        passing = add_passing_frame(kernel, self.load, self.order, shared.order)
        write = banks.access(kernel, shared, passing.frame, writes=True)
        whole = read.values if kernel.parameters.k_pack == 1 else max(read.values, write.values)
        shared = self._arranged(shared, [read, write], whole)
        return shared, fill_through(kernel, self.load, passing, shared, path)

    def _reads_well(self, read: banks.Access) -> bool:
        k_pack = self.kernel.parameters.k_pack
        enough = self.dtype.bits == 32 and not k_pack
        return self.is_scale or enough or read.values >= vector_values(self.dtype, 8 * (k_pack or 1))

    def _arranged(self, shared: Shared, accesses: list[banks.Access], whole: int, run_bytes: int = 1) -> Shared:
        """Pads and swizzles a buffer. `whole` values stay together, and padding follows a multiple of `run_bytes`."""
        kernel, group_bytes = self.kernel, self.dtype.group * self.dtype.bits // 8
        if self.pad and all(self.pad):
            run, pad = self.pad
            factor = 3 if self.dtype.bits == 6 else 1
            runs = [x * factor for x in _PADDED_RUNS if x % run_bytes == 0] if run == AUTOMATIC else [run]
            pads = [x * factor for x in _PADS] if pad == AUTOMATIC else [pad]
            if any(x % group_bytes for x in runs + pads):
                why = f"both numbers must be multiples of {group_bytes} bytes, which hold whole values"
                raise refusal(kernel, self.load, why, self.pad_name)
            shared = banks.padded(kernel.target, shared, accesses, product(runs, pads))
        if self.swizzle_mode == "None":
            return shared
        whole = max(whole, vector_values(self.dtype, 4))
        shared = banks.swizzled(kernel.target, shared, accesses, whole, must=bool(self.swizzle_mode))
        if self.swizzle_mode and not shared.crossed:
            raise refusal(kernel, self.load, "its tile is too small to swizzle", "lds_swizzle_mode")
        return shared

    def _by_load_to_shared(self, plain: Shared, read: banks.Access) -> Staged | None:
        kernel = self.kernel
        entries = [entry for entry in kernel.target.copies if isinstance(entry, LoadToShared)]
        if self.dtype.bits == 6 or not (self.path or any(entry.size_bytes == WIDEST_ACCESS for entry in entries)):
            return None
        # Where a tile is too small for all waves, the narrowest load wastes least.
        entries.sort(key=lambda entry: max(entry.size_bytes * kernel.threads, plain.tile_bytes))
        for entry in entries:
            is_slow = (
                entry.size_bytes < WIDEST_ACCESS and plain.tile_bytes > _FEW_ISSUES * entry.size_bytes * kernel.threads
            )
            if self.path or not is_slow:
                whole = max(read.values, vector_values(self.dtype, entry.size_bytes))
                shared = self._arranged(plain, [read], whole, entry.size_bytes * kernel.target.wave_size)
                if staged := self._filled_in_order(shared, entry):
                    return staged
        return None

    def _filled_in_order(self, shared: Shared, entry: LoadToShared) -> Staged | None:
        """Lanes fill consecutive positions, so the inverse of the shared layout tells each what to fetch."""
        kernel, frame, values = self.kernel, f"{self.register}.copy", count(shared.order)
        run = vector_values(self.dtype, entry.size_bytes)
        if values < run * kernel.threads:  # spare threads fetch the tile again, into room that nobody reads
            shared = replace(shared, least_values=run * kernel.threads)
        positions = digits("p", max(values, shared.least_values))
        fragment = spread(positions, leading(positions, run), kernel.threads)
        if any(digit.axis == REPLICA for digit in fragment.threads):
            return None
        trial, filled = kernel.edited(), f"{frame}.filled"
        trial.add_frame(frame, fragment, [filled])
        trial.coordinates.connect(Split((1, values)), [filled], (f"{frame}.repeat", f"{frame}.position"))
        trial.coordinates.splice(invert(shared.arrangement()), frame)
        for axis in kernel.fragments[self.load.frame].axes:
            own = [digit for digit in shared.order if digit.axis == axis]
            names = [f"{frame}.{digit.name}" for digit in own] or [filled]
            trial.coordinates.connect(Join(tuple(d.weight for d in own) or (0,)), names, [f"{axis}.local"])
        trial.declare("slot", 32)
        trial.coordinates.splice(shared.placement(), frame, {"slot": "slot", "position": filled})
        copy = Copy(self.load.source, View(shared, f"{frame}.address"), frame, instruction=entry)
        if not entry.vectorise(resolve_copy(trial, copy, trial.walk(frame)), fragment):
            return None
        kernel.coordinates, kernel.fragments, kernel.variables = trial.coordinates, trial.fragments, trial.variables
        return shared, [copy]

    def _by_box(self, plain: Shared, read: banks.Access) -> Staged | None:
        """Each wave copies a share of the tile. The copy engine pads, but does not swizzle."""
        kernel, view = self.kernel, self.load.views[0]
        if self.swizzle_mode == "Swizzle":
            raise refusal(kernel, self.load, "a tensor copy can pad its tile, but not swizzle it", "lds_swizzle_mode")
        waves = kernel.threads // kernel.target.wave_size
        wave, shares = kernel.thread(kernel.threads) // kernel.target.wave_size, leading(plain.order[::-1], waves)
        for parts in (shares[:length] for length in range(len(shares), -1, -1)):
            box = match_box(kernel, view, plain, parts) if all(digit.extent == 2 for digit in parts) else None
            choices = self._box_paddings(box.covers) if box else []
            if box and choices:
                shared = banks.padded(kernel.target, plain, [read], choices)
                box = replace(box, shares=tuple((digit, wave // 2**i % 2) for i, digit in enumerate(parts)))
                copy = box_copy(kernel, view, shared, box)
                kernel.coordinates.connect(Formula("wave", (), (wave,)), (), ["wave"])
                return shared, [replace(copy, destination=replace(copy.views[1], limits=(("wave", count(parts)),)))]
        return None

    def _box_paddings(self, covered: Digits) -> list[tuple[int, int]]:
        run, pad = self.pad or (AUTOMATIC, AUTOMATIC)
        runs = [x for x in (8, 16, 32, *_PADDED_RUNS) if count(covered) * self.dtype.bits // 8 % x == 0]
        runs *= self.dtype.bits != 6  # no power of two is a whole number of those
        pads = _PADS if pad == AUTOMATIC else [pad] * (pad % 4 == 0 and pad <= 512)
        return [(x, y) for x in runs for y in pads if run in (AUTOMATIC, x)] + [(0, 0)] * (not (self.pad and run))

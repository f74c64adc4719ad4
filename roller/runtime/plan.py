"""The quick way to launch: all that is fixed by a call's signature is checked and prepared once."""

import copy
import functools
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from roller.data import Packed
from roller.lowering.variant import Binary, Schedule
from roller.ops.types import DataType
from roller.runtime.binding import Binding, one_or_all, scalar_bits
from roller.runtime.gpu import Gpu
from roller.runtime.launcher import Launcher
from roller.runtime.libraries import library_of, place_of, stream_handle, torch_types

MOST_PLANS = 4096  # for one program; past that, the oldest are made again when needed


def _form_of(packed: Packed) -> str | None:
    """All of a Packed but its address, as one string, which keeps its hash. None on the host."""
    place = place_of(packed.data)
    form = place and sys.intern(repr((packed.shape, packed.dtype, packed.layout.chain, type(packed.data), place)))
    vars(packed)["_launch_form"] = form  # a Packed never changes, and copies leave this behind
    return form


def sign(values: Iterable[Any], key: list[Any]) -> list[Any] | None:
    """Appends to `key` all that decides how arguments are checked and which kernels run.

    Returns their addresses and numbers, or None if one of them is on the host. Every launch passes through here.
    """
    words: list[Any] = []
    for value in values:
        if value is None:
            word = 0
            key.append(None)
        elif (kind := type(value)) in torch_types:
            if not value.is_cuda:
                return None
            word = value.data_ptr()
            key += (value.shape, value.stride(), value.dtype, value.get_device(), value.is_neg(), word & 15, not word)
        elif kind is Packed:
            if not (form := value.__dict__.get("_launch_form") or _form_of(value)):
                return None
            if type(data := value.data) in torch_types:  # offloading may have moved or freed its memory
                word, device = data.data_ptr(), data.get_device()
            else:
                word, device = library_of(data).address(data), None
            key += (form, device, word & 15, not word)
        elif kind is float or kind is int or isinstance(value, numbers.Real):
            word = value
            key.append(not value)
        elif not place_of(value):
            return None
        elif kind in torch_types:  # met for the first time just now
            word = (sign((value,), key) or [0])[0]
        else:
            view, word = library_of(value).locate(value)
            key += (kind, view, word & 15)
        words.append(word)
    return words


class Plans(dict[tuple[Any, ...], "Plan"]):
    """Plans by signature."""

    _all: ClassVar[WeakValueDictionary[int, "Plans"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._all[id(self)] = self

    def remember(self, key: Iterable[Any], plan: "Plan") -> None:
        if len(self) >= MOST_PLANS:
            for old in list(self)[: MOST_PLANS // 8]:
                self.pop(old, None)
        self[tuple(key)] = plan

    @classmethod
    def forget_all(cls) -> None:
        for plans in list(cls._all.values()):
            plans.clear()


class Plan:
    """Launches calls whose arrays are all on one GPU, and which differ from `binding` only in addresses and numbers.

    It keeps no array alive. Values and words come in the order of `names`.
    """

    def __init__(
        self, gpu: Gpu, binaries: Sequence[Binary], schedule: Schedule, binding: Binding, names: Sequence[str]
    ) -> None:
        cmd, recipes = binding.interface.command, binding.recipes()
        self.gpu, self.library = gpu, binding.library
        self.current_stream = self.library.current_stream(gpu.index)
        slots = {name: slot for slot, name in enumerate(names) if name not in recipes}
        self.launcher = Launcher(gpu, binaries, schedule, [*names, *recipes], binding.scratch)
        self._scalars = [
            (slots[name], functools.partial(scalar_bits, name, cmd.dtype(name))) for name in binding.scalars
        ]
        self._allocators = [self.library.allocator(binding.like, *recipe[:3]) for recipe in recipes.values()]
        self._address = self.library.address
        new = {name: (index, recipe.present) for index, (name, recipe) in enumerate(recipes.items())}
        self._outputs = [(name, slots.get(name), *new.get(name, (0, None))) for name in cmd.outputs]
        (_, self._given_output, _, present), *others = self._outputs
        self._is_simple = self.library.knows_streams and not others and not present
        spans = {name: operand.footprint.span for name, operand in binding.operands.items()}
        self._hazards = [(a, b, slots[a], slots[b], spans[a], spans[b]) for a, b in binding.hazards]
        self._check_apart = binding.overlap_checker()

    def returning(self, like: Any, shape: tuple[int, ...], dtype: DataType) -> "Plan":
        """The same plan, but its one new output is made in another shape of the same bytes."""
        plan = copy.copy(self)
        plan._allocators = [self.library.allocator(like, shape, dtype, None)]
        return plan

    def _encode_and_check(self, words: list[Any]) -> None:
        for slot, encode in self._scalars:
            words[slot] = encode(words[slot])
        for output, other, first, second, first_span, second_span in self._hazards:
            if -first_span < words[first] - words[second] < second_span:
                self._check_apart(output, other, words[first], words[second])

    def complete(self, words: list[Any], stream: int | None = None) -> list[Any]:
        """Turns the words from `sign` into the launcher's, and returns the arrays made for the outputs."""
        self._encode_and_check(words)
        if stream is not None:
            with self.library.on_stream(stream, self.gpu.index):
                made = [allocate() for allocate in self._allocators]
        else:
            made = [allocate() for allocate in self._allocators]
        words += map(self._address, made)
        return made

    def launch(self, words: Sequence[int], stream: int) -> None:
        if self.library.knows_streams:
            self.launcher(words, stream)
            return
        with self.gpu.current():
            if stream:
                self.gpu.call("StreamSynchronize", 0)  # which the library's own work is ordered before
            self.launcher(words, stream)
            self.gpu.call("StreamSynchronize", stream)

    def result(self, values: Sequence[Any], made: Sequence[Any]) -> Any:
        return one_or_all(
            {
                name: values[slot] if slot is not None else present(made[index]) if present else made[index]
                for name, slot, index, present in self._outputs
            }
        )

    def __call__(self, values: Sequence[Any], words: list[Any], stream: Any = None) -> Any:
        if stream is None and self._is_simple:  # the usual call, in the fewest steps
            self._encode_and_check(words)
            if self._given_output is None:
                words.append(self._address(output := self._allocators[0]()))
            else:
                output = values[self._given_output]
            self.launcher(words, self.current_stream())
            return output
        handle = None if stream is None else stream_handle(stream)
        made = self.complete(words, handle)
        self.launch(words, self.current_stream() if handle is None else handle)
        return self.result(values, made)

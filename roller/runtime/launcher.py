"""One call's kernels, ready to be queued on a GPU again and again with other addresses and scalars."""

import contextlib
import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, cast

from roller.lowering.variant import Binary, Integer, Pointer, ScalarBits, Schedule
from roller.runtime.cuda import CudaGpu, EncodedTensorMap
from roller.runtime.gpu import DeviceError, Gpu
from roller.runtime.replays import Kernel, replays_of
from roller.runtime.scratch import Arrangement, scratch_of


class Launcher:
    """Takes one *word* for each of `names`: a tensor's address, or a scalar's bits.

    The kernels' parameters all point into one array of words, so a single write patches every launch. A tensor
    that is not among the names is null. `given_scratch` names the word that replaces each region of scratch, if any.
    """

    def __init__(
        self,
        gpu: Gpu,
        binaries: Sequence[Binary],
        schedule: Schedule,
        names: Sequence[str],
        given_scratch: Mapping[int, str],
    ) -> None:
        launches = [pair for pair in zip(binaries, schedule.launches, strict=True) if pair[1].workgroups]
        arrangement = Arrangement.of(schedule)
        slots = {name: slot for slot, name in enumerate([*names, *arrangement.places])}
        first_spare = len(names) + len(arrangement.places)  # a name may come twice; its last word counts
        self._gpu = gpu
        self._words = (ctypes.c_uint64 * (first_spare + sum(len(launch.arguments) for _, launch in launches)))()
        self._write_words = struct.Struct(f"{len(names)}Q").pack_into
        self._written: Sequence[int] | None = None

        sizes = [0 if region in given_scratch else size for region, size in enumerate(arrangement.sizes)]
        self._scratch_sizes = (sizes[0], sizes[1]) if launches and any(sizes) else None
        self._scratch = scratch_of(gpu)
        self._regions: tuple[int, ...] = (0, 0)
        self._zeroed_bytes = arrangement.sizes[1]
        self._given_scratch = {region: slots[name] for region, name in given_scratch.items()}
        self._temporaries = [(slots[name], *place) for name, place in arrangement.places.items()]

        self._replays = replays_of(gpu) if len(launches) > 1 and isinstance(gpu, CudaGpu) else None
        self._identity = object()  # stands for this launcher among the replays, without keeping it alive

        self._maps: list[tuple[int, EncodedTensorMap]] = []
        self._parameters: list[Any] = []
        self._kernels: list[Kernel] = []
        self._configs, self._submitters = [], []
        self._stream: int | None = 0
        spare = iter(range(first_spare, len(self._words)))
        with gpu.lock, gpu.current():
            for binary, launch in launches:
                pointers = []
                for argument in launch.arguments:
                    slot = next(spare)
                    if isinstance(argument, Integer):
                        self._words[slot] = cast(int, argument.value)
                    else:
                        slot = slots.get(argument.name if isinstance(argument, ScalarBits) else argument.tensor, slot)
                    if isinstance(argument, Integer | Pointer | ScalarBits):
                        pointers.append(ctypes.addressof(self._words) + 8 * slot)
                    else:
                        self._maps.append((slot, tensor_map := EncodedTensorMap(cast(CudaGpu, gpu), argument)))
                        pointers.append(tensor_map.location)
                self._parameters.append(parameters := (ctypes.c_void_p * len(pointers))(*pointers))
                self._kernels.append(kernel := Kernel(binary, launch, ctypes.addressof(parameters)))
                config, submit = gpu.submitter(*kernel)
                self._configs.append(config)
                self._submitters.append((submit, f"launching {launch.symbol}"))

    def __call__(self, words: Sequence[int], stream: int) -> None:
        """`words` must not be changed afterwards: they are kept, to see what the next call changes."""
        gpu = self._gpu
        with gpu.lock:
            previous, regions, call, has_begun = gpu.enter(), self._regions, None, False
            try:
                if self._scratch_sizes or self._replays:
                    is_capturing = stream != 0 and gpu.is_capturing(stream)
                    if self._scratch_sizes:
                        regions = self._scratch.regions(stream, self._scratch_sizes, is_capturing)
                    if self._replays and not is_capturing:
                        call = (self._identity, stream, regions, *words)
                        if replay := self._replays.ready.get(call):
                            if status := replay():
                                gpu.check(status, self._submitters[0][1])
                            return
                if regions is not self._regions or words != self._written:
                    self._patch(words, regions)
                if stream != self._stream:
                    for config in self._configs:
                        config.stream = self._stream = stream
                has_begun = True
                for submit, doing in self._submitters:
                    if status := submit():
                        gpu.check(status, doing)
                if call and self._replays:
                    self._replays.count(call, self._kernels, stream)
            except BaseException:  # such as Ctrl-C, which may come between any two lines
                self._forget_patches()
                if has_begun:
                    self._zero_counters(words, regions, stream)
                raise
            finally:
                if previous is not None:
                    gpu.leave(previous)

    def _forget_patches(self) -> None:
        self._written, self._regions, self._stream = None, (0, 0), None
        for _, tensor_map in self._maps:
            tensor_map.address = 0

    def _zero_counters(self, words: Sequence[int], regions: tuple[int, ...], stream: int) -> None:
        """A later kernel of the call would have done so, and other programs share them."""
        if self._zeroed_bytes:
            with contextlib.suppress(DeviceError):  # then the first error says why
                self._gpu.call("MemsetD8Async", self._start(1, words, regions), 0, self._zeroed_bytes, stream)

    def _start(self, region: int, words: Sequence[int], regions: tuple[int, ...]) -> int:
        given = self._given_scratch.get(region)
        return regions[region] if given is None else words[given]

    def _patch(self, words: Sequence[int], regions: tuple[int, ...]) -> None:
        memory, self._written = self._words, None
        self._write_words(memory, 0, *words)
        if regions is not self._regions or self._given_scratch:
            for slot, region, offset in self._temporaries:
                memory[slot] = self._start(region, words, regions) + offset
            self._regions = regions
        for slot, tensor_map in self._maps:
            if memory[slot] != tensor_map.address:
                tensor_map.point_at(memory[slot])
        self._written = words

"""A compiled Command: a small family of variants, of which each call picks one by its sizes."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from roller import cache, tuned, variant_cache
from roller.data.arrays import is_torch
from roller.data.tracing import untraced
from roller.lowering import compiler, llvm_process, targets
from roller.lowering.parameters import Parameters
from roller.lowering.variant import Binary, Call, Schedule
from roller.ops import Command, Scratch, T_Mul
from roller.ops.dimensions import Sizes, named_sizes
from roller.ops.errors import RollerError
from roller.runtime import devices, emulated, staging, timing
from roller.runtime.binding import Binding, Interface, array_in
from roller.runtime.dlpack import Place
from roller.runtime.emulated import Emulator
from roller.runtime.gpu import Gpu
from roller.runtime.launcher import Launcher
from roller.runtime.libraries import stream_handle
from roller.runtime.operands import POISON
from roller.runtime.plan import Plan, Plans, sign
from roller.runtime.scratch import Arrangement

LARGE_SIZES = {"M": 8192, "N": 8192, "K": 8192}
_COUNTED = ("bank_conflicts", "lds_bytes_read", "lds_bytes_written", "global_bytes_read", "global_bytes_written")


class Job(NamedTuple):
    """A call, with the device and the kernels that will run it."""

    device: Gpu | Emulator
    binaries: Sequence[Binary]  # one for each launch
    schedule: Schedule


class Program:
    """Call it with the Command's inputs by name. It returns the output, or a dict of several.

    Outputs are allocated unless given. `stream=` names a stream other than the array library's current one.
    Calls from several threads are safe.
    """

    def __init__(
        self,
        command: Command,
        target: str,
        parameters: Parameters,
        sizes: Sizes | None = None,
        emulate: bool | str = False,
    ) -> None:
        if not isinstance(command, Command):
            raise RollerError(f"roller.compile takes a Command, not {command!r:.100}")
        self.command, self.target, self.given_parameters = copy.deepcopy(command), targets.target(target), parameters
        self.pinned_sizes = None if sizes is None else named_sizes(sizes)
        self.sizes = dict(LARGE_SIZES) if self.pinned_sizes is None else self.pinned_sizes
        self.interface = Interface(self.command)
        self.last_run: list[tuple[str, Any]] = []  # each emulated launch's symbol and RunStats
        self.guard_bytes = 0  # for tests: poison around the GPU's copies of host arrays, checked after each call
        self.uses_tuning = True
        self._emulate = emulate
        if emulate and self.target.vendor != "amd":
            raise RollerError(f"only AMD targets can be emulated, not {target}: leave out emulate=")
        self._stream_keyword = "" if "stream" in self.interface.names else "stream"
        self._variants: dict[compiler.Specialisation, compiler.Variant] = {}
        self._launchable: dict[compiler.Specialisation, compiler.Variant] = {}  # which may lack their graphs
        self._refused: set[compiler.Specialisation] = set()
        self._plans = Plans()
        self._compiling: dict[int, threading.Lock] = {}  # by process: a fork may inherit one that is held

    # What was compiled.

    @functools.cached_property
    def home(self) -> Gpu | Emulator | None:
        """Where calls run whose arrays are all on the host."""
        name, vendor = self.target.name, self.target.vendor
        if self._emulate:
            return Emulator(name) if self._emulate is True else Emulator(name, self._emulate)
        fallback = Emulator(name) if vendor == "amd" else None
        return next((gpu for gpu in devices.gpus(vendor) if gpu.target == name), fallback)

    @property
    def device(self) -> str:
        return str(self.home or f"{self.target.name} (no such GPU here)")

    @functools.cached_property
    def described_call(self) -> Call:
        """A call with dense tensors of the pinned sizes, or else of large ones."""
        return self.interface.dense_call(self.command.example_shapes(self.sizes), self.home.units if self.home else 0)

    @functools.cached_property
    def variant(self) -> compiler.Variant:
        """The one that `kernels`, `assembly`, `stats` and so on describe."""
        return self.variant_for(self.described_call)

    @property
    def variants(self) -> list[compiler.Variant]:
        """Those used so far."""
        return [self._lowered(specialisation) for specialisation in list(self._launchable)]

    @property
    def kernels(self) -> tuple[compiler.Kernel, ...]:
        return self.variant.kernels

    @property
    def assembly(self) -> str:
        return self.variant.main.binary.assembly

    @property
    def llvm_ir(self) -> str:
        return self.variant.main.binary.llvm_ir

    @property
    def code_object(self) -> bytes:
        if not (code := self.variant.main.binary.code_object):
            raise RollerError("a cubin needs NVIDIA's assembler, ptxas; it comes with Roller's `cuda` extra")
        return code

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.variant.main.parameters)

    @property
    def stats(self) -> dict[str, Any]:
        """The main kernel's resources and, after an emulated call, what that call's kernels did."""
        counted = {name: sum(getattr(run, name) for _, run in self.last_run) for name in _COUNTED}
        return {**self.variant.main.binary.stats, **(counted if self.last_run else {})}

    def explain(self) -> str:
        """Which parameters and instructions were chosen, and why."""
        return self.variant.explain()

    def __repr__(self) -> str:
        return f"<Program for {self.device}: {list(self.command.inputs)} -> {list(self.command.outputs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.command, self.target.name, self.given_parameters, self.pinned_sizes, self._emulate)

    def specialise(self, call: Call) -> compiler.Specialisation:
        if self.uses_tuning and (winner := tuned.recall(self.command, self.target.name, self.given_parameters, call)):
            with contextlib.suppress(RollerError):
                tried = compiler.specialise(self.command, self.target, Parameters.of(**winner), call)
                if tried not in self._refused:
                    return tried
        return compiler.specialise(self.command, self.target, self.given_parameters, call)

    def _made_for(self, call: Call, make: Callable[[compiler.Specialisation], compiler.Variant]) -> compiler.Variant:
        """A tuned winner that was found with other strides or alignments may not suit these."""
        specialisation = self.specialise(call)
        try:
            return make(specialisation)
        except RollerError:
            self._refused.add(specialisation)
            if (own := self.specialise(call)) == specialisation:
                raise
        return make(own)

    def variant_for(self, call: Call) -> compiler.Variant:
        return self._made_for(call, self._lowered)

    def _assemble(self, llvm_ir: str, symbol: str, processor: str) -> Binary:
        return cache.assemble(llvm_ir, symbol, processor, eager=isinstance(self.home, Gpu))

    def _lowered(self, specialisation: compiler.Specialisation) -> compiler.Variant:
        lock = self._compiling.setdefault(os.getpid(), threading.Lock())
        with lock if specialisation not in self._variants else contextlib.nullcontext():
            if specialisation not in self._variants:
                llvm_process.warm_up()
                variant = compiler.lower(self.command, specialisation, self._assemble)
                self._variants[specialisation] = self._launchable[specialisation] = variant
        return self._variants[specialisation]

    def _launchable_for(self, call: Call) -> compiler.Variant:
        return self._made_for(call, self._loaded)

    def _loaded(self, specialisation: compiler.Specialisation) -> compiler.Variant:
        if (variant := self._launchable.get(specialisation)) is None:
            lower = functools.partial(self._lowered, specialisation)
            variant = variant_cache.launchable(self.command, specialisation, lower, self._assemble)
            self._launchable[specialisation] = variant
        return variant

    def variant_of(self, /, **arguments: Any) -> compiler.Variant:
        """The variant that a call with these arguments runs."""
        binding = self.check(arguments)
        return self.variant_for(binding.call(self.device_for(binding.place).units))

    def adopt(self, call: Call, variant: compiler.Variant) -> None:
        """Has calls like this one launch a variant that was compiled elsewhere."""
        self._launchable[self.specialise(call)] = variant

    def scratch_bytes(self, /, **arguments: Any) -> dict[str, int]:
        """How large each Scratch of the Command must be for a call with these arguments."""
        sizes = Arrangement.of(self.job(self.check(arguments)).schedule).sizes
        return {name: sizes[self.command.argument(name, Scratch).policy != "none"] for name in self.command.scratch}

    # Running.

    def check(self, arguments: Mapping[str, Any]) -> Binding:
        return Binding(self.interface, arguments, keep_strides=isinstance(self.home, Emulator))

    def device_for(self, place: Place | None) -> Gpu | Emulator:
        name, device = self.target.name, devices.gpu_at(*place) if place else self.home
        if device is None:
            raise RollerError(
                f"kernels for {name} run only on such a GPU, but {devices.why_no_gpu(self.target.vendor)}. "
                "They can still be compiled here, and AMD targets such as gfx950 run on the emulator"
            )
        if place and (device.target != name or self._emulate):
            raise RollerError(
                f"the arrays are on {device}, but this program runs on {self.device}: "
                f"compile for {device.target}, or pass host arrays"
            )
        return device

    def job(self, binding: Binding) -> Job:
        device = self.device_for(binding.place)
        if binding.is_empty:
            return Job(device, (), Schedule((), ()))
        if isinstance(device, Emulator):
            emulated.refuse_if_too_long(self.command, binding.shapes)
        call = binding.call(device.units)
        variant = self._launchable_for(call)
        schedule = variant.schedule(call)
        binding.check_scratch(Arrangement.of(schedule).sizes)
        return Job(device, [kernel.binary for kernel in variant.kernels], schedule)

    def plan(self, arguments: Mapping[str, Any], names: Sequence[str]) -> Plan | None:
        """For calls like this one, if its arrays are all on a GPU. Their values will come in the order of `names`."""
        binding = self.check(arguments)
        if not binding.place or not all(x.place and not x.missing_bytes for x in binding.operands.values()):
            return None
        gpu, binaries, schedule = self.job(binding)
        assert isinstance(gpu, Gpu)
        return Plan(gpu, binaries, schedule, binding, names)

    def run_staged(self, arguments: Mapping[str, Any], stream: Any = None) -> Any:
        """A call with arrays on the host."""
        binding = self.check(arguments)
        device, binaries, schedule = self.job(binding)
        if isinstance(device, Emulator):
            if stream is not None:
                raise RollerError(f"this program runs on {device}, which has no streams: leave out stream=")
            outputs = staging.Outputs(binding, POISON)
            self.last_run = device.run(binaries, schedule, binding, outputs.operands)
            return outputs.finish()
        current = binding.library.current_stream(device.index)() if binding.place else 0
        handle = current if stream is None else stream_handle(stream)
        with binding.library.on_stream(handle, device.index) if handle != current else contextlib.nullcontext():
            outputs = staging.Outputs(binding, None)
        launcher = functools.partial(Launcher, device, binaries, schedule, given_scratch=binding.scratch)
        staging.run(launcher, device, outputs, handle, self.guard_bytes)
        return outputs.finish()

    def time(self, /, **arguments: Any) -> float:
        """The seconds that a call's kernels take on a real GPU. Pass host arrays, and its caches are kept cold."""
        binding = self.check(arguments)
        device, binaries, schedule = self.job(binding)
        if not isinstance(device, Gpu):
            raise RollerError(f"timing needs a real GPU, and this program runs on {device}")
        outputs = staging.Outputs(binding, None)
        with device.current():
            device.call("CtxSynchronize")  # the arguments may still be in the making
        launcher = functools.partial(Launcher, device, binaries, schedule, given_scratch=binding.scratch)
        return timing.seconds_per_call(launcher, device, outputs)

    def find_plan(self, arguments: dict[str, Any]) -> tuple[Plan | None, list[Any]]:
        """The remembered plan for these arguments, with their words; no plan if an array is on the host."""
        key = list(arguments)
        if (words := sign(arguments.values(), key)) is None:
            return None, []
        plan = self._plans.get(tuple(key))
        if plan is None and (plan := self.plan(arguments, list(arguments))):
            self._plans.remember(key, plan)
        return plan, words

    @untraced
    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            raise RollerError(f"a program takes its arguments by name: {', '.join(self.interface.names)}")
        stream = arguments.pop(self._stream_keyword, None)
        plan, words = self.find_plan(arguments)
        return plan(tuple(arguments.values()), words, stream) if plan else self.run_staged(arguments, stream)

    @untraced
    def bind(self, /, **arguments: Any) -> "Bound":
        """Fixes arguments for repeated calls. With all inputs fixed, outputs are made once and a call only launches."""
        return Bound(self, arguments)


class Bound:
    """A program with some or all of its arguments. It keeps them alive, and reads what they hold at each call."""

    def __init__(self, program: Program, arguments: dict[str, Any]) -> None:
        self.program, self._stream = program, arguments.pop(program._stream_keyword, None)
        program.interface.check_names(arguments)
        self.arguments = arguments
        self._plan: Plan | None = None
        try:
            program.command.check_given(arguments, {name: arguments.get(name, 1) for name in program.command.scalars})
        except RollerError:
            return  # the rest come with each call
        if arguments.keys() >= program.command.scalars.keys():
            plan, self._words = program.find_plan(arguments)
            if plan and plan.library.knows_streams:  # other libraries take their arrays to be immutable
                handle = None if self._stream is None else stream_handle(self._stream)
                self._result = plan.result(tuple(arguments.values()), plan.complete(self._words, handle))
                self._current_stream = plan.current_stream if handle is None else functools.partial(int, handle)
                self._plan = plan
                # A torch tensor can be given other memory, and would then free that which the launch points to.
                self._kept = [array.detach() for array in map(array_in, arguments.values()) if is_torch(array)]

    @untraced
    def __call__(self, /, *positional: Any, **more: Any) -> Any:
        """`more` adds to the bound arguments, or replaces some, for this call."""
        if positional:
            return self.program(*positional)  # which refuses them
        if self._plan and not more:
            self._plan.launcher(self._words, self._current_stream())
            return self._result
        if self._plan and list(more) == [self.program._stream_keyword] and more["stream"] is not None:
            self._plan.launcher(self._words, stream_handle(more["stream"]))
            return self._result
        stream = {} if self._stream is None else {"stream": self._stream}
        return self.program(**{**self.arguments, **stream, **more})


@untraced
def compile(
    cmd: Command,
    target: str | None = None,
    *,
    sizes: Sizes | None = None,
    emulate: bool | str = False,
    **parameters: Any,
) -> Program:
    """Compiles a Command for a target: by default this machine's GPU, else an emulated gfx950.

    Kernels are made as calls need them, or at once for `sizes`, such as {"M": 16, "N": 4096, "K": 4096}.
    `emulate` runs on the emulator even beside a real GPU; "shuffled" or "serial" also orders the workgroups.
    """
    name = target or (devices.EMULATED_BY_DEFAULT if emulate else devices.default_target())
    program = Program(cmd, name, Parameters.of(**parameters), sizes, emulate)
    if sizes is not None:
        program._launchable_for(program.described_call)
    elif parameters or any(isinstance(op, T_Mul) and op.settings for op in cmd.operations):
        try:
            call = program.described_call
        except RollerError:
            return program  # the graph has sizes of its own, which only a call will tell
        program.specialise(call)  # refuses parameters that cannot work
    return program

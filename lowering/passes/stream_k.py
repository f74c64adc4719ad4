"""Stream-K and split-K: several workgroups share one tile's K loop, and the last to finish adds up their sums."""

from collections.abc import Callable
from dataclasses import replace

from roller.lowering.control import Arrive, Body, Compute, Copy, If, Let, Loop, Multiply, Node, Register, View, find
from roller.lowering.economy import Economy
from roller.lowering.job import Job, Memory, Workspace
from roller.lowering.kernel_graph import OUTPUT, WORKGROUP, KernelGraph
from roller.lowering.matching import instruction_of, sums_held
from roller.lowering.parameters import Parameters
from roller.lowering.shared import Shared
from roller.lowering.target import MatrixInstruction
from roller.ops.expr import Index, ceil_div, highest, maximum, minimum
from roller.ops.layout import Layout
from roller.ops.transforms import Join, Merge, Split
from roller.ops.types import INT32, DataType

_VECTOR = 4  # sums that a thread stores side by side
_MANY_SUMS = 64  # for each thread, from which storing them costs more than asking whether that is needed
_SIGNAL_CLOCKS = 1000
STORE_BYTES_PER_CLOCK = 48  # of one compute unit
_LOADED_AT_ONCE = 64  # registers for the sums of others


def splits_k(parameters: Parameters) -> bool:
    return parameters.number("split_k") > 1 or parameters.streams


def most_sharers(parameters: Parameters) -> int:
    """Of a tile of the last wave. One workgroup reads all their sums, which takes longer the larger they are."""
    return 4 if parameters.number("mac_m") * parameters.number("mac_n") > 64 * 128 else 8


def sharers_at_once(job: Job, parameters: Parameters) -> int:
    """Those whose partial sums a thread loads together."""
    return max(min(_LOADED_AT_ONCE // sums_held(job, parameters), parameters.split_k or 4, 8), 1)


def lead_steps(job: Job, parameters: Parameters, instruction: MatrixInstruction) -> int:
    """By which a tile's first sharer works longer, so that the others' sums are stored by the time it ends."""
    values = parameters.number("mac_m") * parameters.number("mac_n") * len(job.products)
    if sums_held(job, parameters) < _MANY_SUMS:
        return 0
    storing = _SIGNAL_CLOCKS + 4 * values / STORE_BYTES_PER_CLOCK
    return round(storing * instruction.rate / (values * parameters.number("mac_k")))


def share_k(
    kernel: KernelGraph, patches: Index, resident: Index, on_patch: Callable[[Body], Body]
) -> tuple[Index, Body]:
    """How many teams there are, and their work. Each takes `share` steps in a row of the `streamed` patches."""
    loop, parameters = kernel.k_loop, kernel.parameters
    assert loop
    steps = maximum(loop.stop, 1)
    splits = parameters.number("split_k")
    if splits > 1:
        lead = minimum(lead_steps(kernel.job, parameters, instruction_of(kernel.job, kernel.target)), steps // splits)
        teams, streamed, share = patches * splits, patches, ceil_div(maximum(steps - lead, 1), splits)
    else:
        teams = resident
        modes = {"standard": patches, "last_wave": patches % teams}
        streamed = modes.get(str(parameters.stream_k), minimum(patches, patches % teams + teams))
        least = ceil_div(steps, most_sharers(parameters)) if parameters.stream_k == "last_wave" else 1
        share = maximum(ceil_div(streamed * steps, teams), least)

    # The caps keep these in 32 bits. A wider division is a call, after which ptxas takes no value to be uniform.
    def start_of_team(team: Index) -> Index:
        return minimum(team * share, streamed * steps)

    def start_of_patch(patch: Index) -> Index:
        return minimum(patch, streamed) * steps

    team, patch = kernel.declare("team", highest(teams)), kernel.variables["patch"]
    begin, end = (kernel.declare(name, highest(loop.stop) + 1) for name in ("k.begin", "k.end"))
    first, sharers = kernel.declare("first_sharer", highest(teams)), kernel.declare("sharers", highest(teams) + 1)
    if splits > 1:
        streaming: Body = (
            Let(patch, team // splits),
            Let(begin, minimum(team % splits, 1) * maximum(loop.stop - (splits - team % splits) * share, 0)),
            Let(end, maximum(loop.stop - (splits - 1 - team % splits) * share, 0)),
            Let(first, patch * splits),
            Let(sharers, splits),
        )
        slots, slot = teams, lambda sharer: sharer
    else:
        # A team has partial sums for two patches at most: its first and its last.
        slots, slot = teams * 2, lambda sharer: sharer * 2 + minimum(patch - start_of_team(sharer) // steps, 1)
    position = kernel.body.index(loop)
    work = (*kernel.body[:position], replace(loop, start=begin, stop=end))
    gather = _gather(kernel, kernel.body[position + 1 :], streamed, slots, slot)
    if splits > 1:
        return teams, (*streaming, *on_patch(work + gather))
    item, shared_items = kernel.declare("item", 2**31), kernel.declare("shared_items", 2**30)
    whole_items = (patches - streamed) // teams
    whole_first = parameters.stream_k in ("two_tile_dp_first", "last_wave")
    streaming = (
        Let(patch, start_of_team(team) // steps + item - (whole_items if whole_first else 0)),
        Let(begin, maximum(start_of_team(team) - start_of_patch(patch), 0)),
        Let(end, minimum(start_of_team(team + 1) - start_of_patch(patch), loop.stop)),
    )
    whole: Body = (
        Let(patch, streamed + (item - (0 if whole_first else shared_items)) * teams + team),
        Let(begin, 0),
        Let(end, loop.stop),
    )
    sharing = (
        Let(first, start_of_patch(patch) // share),
        Let(sharers, (start_of_patch(patch) + steps - 1) // share - first + 1),
    )
    alone = (Let(first, team), Let(sharers, 1))
    if Economy.LATE_INDICES in kernel.economy:
        work += (If((patch, streamed), sharing, alone),)
    else:
        streaming, whole = streaming + sharing, whole + alone
    choose = If((item, whole_items), whole, streaming) if whole_first else If((item, shared_items), streaming, whole)
    touched = ceil_div(start_of_team(team + 1), steps) - start_of_team(team) // steps
    return teams, (
        Let(shared_items, maximum(touched, 0)),
        Loop(item, 0, shared_items + whole_items, (choose, *on_patch(work + gather))),
    )


def _gather(kernel: KernelGraph, epilogue: Body, patches: Index, slots: Index, slot: Callable[[Index], Index]) -> Body:
    """Runs the epilogue in the last workgroup to arrive, on the partial sums added in index order."""
    team, first, sharers = (kernel.variables[name] for name in ("team", "first_sharer", "sharers"))
    sharer, is_last = kernel.declare("sharer", highest(team) + 1), kernel.declare("is_last", 2)
    cluster, coordinates = kernel.cluster(), kernel.coordinates
    rank = WORKGROUP % cluster
    tile_values = kernel.tile("m") * kernel.tile("n") * kernel.parameters.number("workgroup_size_z")
    threads = kernel.parameters.threads
    vector = _VECTOR if tile_values // threads % _VECTOR == 0 else 1
    extents = (tile_values // threads // vector, threads, vector)
    coordinates.connect(Split(extents[::2]), [f"{OUTPUT}.register"], ("sums.vector", "sums.value"))
    coordinates.connect(Merge(extents), ("sums.vector", "thread", "sums.value"), ["sums.position"])
    at_once = sharers_at_once(kernel.job, kernel.parameters)
    coordinates.connect(Join((1,), -first), ["sharer"], ["sharer.rank"])
    stores: list[Node] = []
    zeros: list[Node] = []
    additions: list[Node] = []
    for number, multiply in enumerate(find(kernel.body, Multiply)):
        total = multiply.result
        memory = _scratch(kernel, f"sums{number}", total.dtype, slots * cluster * tile_values, zeroed=False)
        views = []
        for name, whose in (("own", team), *((f"other{i}", sharer + i) for i in range(at_once))):
            dimension = f"{memory.label}.{name}"
            coordinates.connect(
                Join((1,), (slot(whose) * cluster + rank) * tile_values), ["sums.position"], [dimension]
            )
            views.append(View(memory, dimension))
        stores.append(Copy(total, views[0], OUTPUT))
        zeros.append(Compute(total, "zero"))
        for i, view in enumerate(views[1:]):
            part = Register(f"{total}.part{i}", total.dtype, OUTPUT)
            limits = (("sharer.rank", sharers - i),) * (i > 0)
            additions += [Copy(replace(view, limits=limits), part, OUTPUT), Compute(total, "add", (total, part))]
    arrivals = _scratch(kernel, "arrivals", INT32, patches * cluster, zeroed=True)
    coordinates.connect(Join((cluster,), rank), ["patch"], ["arrivals.address"])
    arrive = Arrive(is_last, View(arrivals, "arrivals.address"), sharers, Shared.flat("mailbox", INT32, 2))
    hand_in: Body = (*stores, arrive)
    if sums_held(kernel.job, kernel.parameters) < _MANY_SUMS:
        add_up = (*zeros, Loop(sharer, first, first + sharers, tuple(additions), at_once))
    else:  # the first sharer's sums come first, so it can keep them; and if the others are done, not even store them
        peek = If((first, team), (Let(is_last, 0),), (replace(arrive, only_if_last=True),))
        hand_in = (peek, If((is_last, 1), hand_in))
        start = first + 1 - minimum(maximum(team - first, 0), 1)
        add_up = (If((first, team), tuple(zeros)), Loop(sharer, start, first + sharers, tuple(additions), at_once))
    return Let(is_last, 1), If((1, sharers), (*hand_in, If((0, is_last), add_up))), If((0, is_last), epilogue)


def _scratch(kernel: KernelGraph, name: str, dtype: DataType, values: Index, zeroed: bool) -> Memory:
    label = f"{kernel.job.name}_{name}"
    memory = Memory.temporary(label, dtype, Layout(), 1, values)
    kernel.scratch += (Workspace(memory, zeroed=zeroed),)
    return memory

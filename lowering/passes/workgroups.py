"""Gives tiles to workgroups: their order, clusters, persistent loops and groups of rows."""

from dataclasses import replace
from itertools import pairwise

from roller.lowering.control import Body, If, Let, Loop, Node
from roller.lowering.kernel_graph import WORKGROUP, KernelGraph
from roller.lowering.passes.stream_k import share_k, splits_k
from roller.lowering.symbols import UNITS
from roller.ops.expr import Index, ceil_div, highest, maximum, minimum, var
from roller.ops.transforms import Formula, Split

_GROUPS_AT_ONCE = 8  # whose offsets are loaded together


def map_workgroups(kernel: KernelGraph) -> KernelGraph:
    """A *team* is a cluster, or a lone workgroup. It works on one *patch* of tiles at a time."""
    kernel = kernel.edited()
    job, parameters, cluster = kernel.job, kernel.parameters, kernel.cluster()
    # Each group of rows may end in a partial tile.
    row_tiles = job.size("m") // kernel.tile("m") + job.groups[1] if job.groups else kernel.tiles("m")
    extents = (ceil_div(row_tiles, kernel.cluster("m")), ceil_div(kernel.tiles("n"), kernel.cluster("n")))
    patches = job.size("b") * extents[0] * extents[1]
    kernel.variables["workgroup"] = WORKGROUP
    patch = kernel.declare("patch", 2**31)
    locate = _connect_patches(kernel, extents)

    def on_patch(body: Body) -> Body:
        return (*locate, *(_within_group(kernel, body) if job.groups else body))

    most = parameters.num_wgs or UNITS * parameters.number("workgroups_per_cu")
    resident = maximum(most // cluster, 1)
    if splits_k(parameters):
        teams, body = share_k(kernel, patches, resident, on_patch)
    elif parameters.persistent or parameters.number("loop_over_tiles") > 1:
        each = parameters.number("loop_over_tiles")
        teams = ceil_div(patches, each) if each > 1 else minimum(patches, resident)
        body = (Loop(patch, kernel.declare("team", 2**31), patches, on_patch(kernel.body), teams),)
    else:
        teams = patches
        body = (Let(patch, kernel.declare("team", 2**31)), *on_patch(kernel.body))
    _connect_teams(kernel, teams)
    return replace(kernel, body=(Let(kernel.variables["team"]), *body), workgroups=teams * cluster)


def _connect_teams(kernel: KernelGraph, teams: Index) -> None:
    remapped = bool(kernel.parameters.workgroup_remap_xcc)
    ranks = (teams, kernel.cluster("n"), kernel.cluster("m"))
    kernel.coordinates.connect(Split(ranks), ["workgroup"], ("dispatched" if remapped else "team", "n.rank", "m.rank"))
    if remapped:  # hardware deals workgroups to chiplets in turn; give each chiplet a run of neighbours instead
        chiplets, turn = kernel.target.chiplets, var("dispatched", 2**31)
        chiplet = turn % chiplets
        team = chiplet * (teams // chiplets) + minimum(chiplet, teams % chiplets) + turn // chiplets
        kernel.coordinates.connect(Formula("by chiplet", ("dispatched",), (team,)), ["dispatched"], ["team"])


def _connect_patches(kernel: KernelGraph, extents: tuple[Index, Index]) -> Body:
    """Orders patches in bands along one axis, so that those under way together share operands in the cache."""
    job, parameters, coordinates = kernel.job, kernel.parameters, kernel.coordinates
    batched = job.size("b") != 1
    if batched:
        coordinates.connect(Split((job.size("b"), extents[0] * extents[1])), ["patch"], ("b", "patch.in_matrix"))
    source = "patch.in_matrix" if batched else "patch"
    banded = parameters.workgroup_mapping_dim or 0
    length, across, width = extents[banded], extents[1 - banded], parameters.number("workgroup_mapping_value")
    number = var(source, 2**31)
    first, within = number // (width * across) * width, number % (width * across)
    height = maximum(minimum(width, length - first), 1)
    outputs = (f"{'mn'[banded]}.patch", f"{'nm'[banded]}.patch")
    band = Formula(f"bands of {width}", (source,), (first + within % height, within // height))
    coordinates.connect(band, [source], outputs)
    if job.groups:
        kernel.declare("m.slot", 2**31)
    names = ["m.slot" if job.groups else "m.tile", "n.tile"]
    for axis, extent, name in zip("mn", extents, names, strict=True):
        coordinates.connect(Split((extent, kernel.cluster(axis))).inverse(), (f"{axis}.patch", f"{axis}.rank"), [name])
    return (Let(kernel.variables["b"], None if batched else 0), *(Let(kernel.variables[name]) for name in names))


def _within_group(kernel: KernelGraph, body: Body) -> Body:
    """Finds the group of rows that tile number "m.slot" falls in, if any, by counting the groups' tiles."""
    assert kernel.job.groups
    (offsets, groups), rows = kernel.job.groups, kernel.job.size("m")
    slot, batch, start, end, tile = (kernel.variables[n] for n in ("m.slot", "b", "m.start", "m.end", "m.tile"))
    run, seen = kernel.declare("groups.run", groups), kernel.declare("tiles_before", 2**30)
    edges = [kernel.declare(f"groups.edge{i}", highest(rows) + 1) for i in range(_GROUPS_AT_ONCE + 1)]
    first = run * _GROUPS_AT_ONCE
    least = int(kernel.job.guard != 1)  # tiles: a guarded job lowers flags, which it must even if all groups are empty
    search: list[Node] = [Let(x, minimum(offsets.entry(minimum(first + i, groups)), rows)) for i, x in enumerate(edges)]
    for i, (low, high) in enumerate(pairwise(edges)):
        group = minimum(first + i, maximum(groups - 1, 0)) if least else first + i
        found = (Let(batch, group), Let(start, low), Let(end, high), Let(tile, slot - seen))
        search += [If((seen, slot + 1), found), Let(seen, seen + ceil_div(maximum(high - low, 0), kernel.tile("m")))]
    unset = tuple(Let(variable, 0) for variable in (seen, start, end, tile))
    return (
        *unset,
        Loop(run, 0, ceil_div(groups, _GROUPS_AT_ONCE), (If((seen, slot + 1), tuple(search)),)),
        If((slot, maximum(seen, least)), body),
    )

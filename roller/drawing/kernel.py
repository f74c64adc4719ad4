"""One kernel of a program, with its graph after each pass."""

from functools import cached_property

from roller.drawing.changes import Changes
from roller.drawing.control import draw_control
from roller.drawing.coordinates import draw_coordinates
from roller.drawing.lanes import draw_banks, draw_lanes
from roller.drawing.names import Names
from roller.drawing.picture import Picture
from roller.lowering.compiler import run_passes
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.errors import RollerError, unknown
from roller.program import Program

GRAPHS = {"control": draw_control, "coordinates": draw_coordinates}
TABLES = {"lanes": draw_lanes, "banks": draw_banks}


class KernelPictures:
    """`number` counts the program's launches; None is the main one. A launch of several graphs shows its first."""

    def __init__(self, program: Program, number: int | None = None) -> None:
        if number is not None and number not in range(len(program.kernels)):
            raise RollerError(f"kernel must be from 0 to {len(program.kernels) - 1} for this program, not {number!r}")
        self.program, self.names = program, Names(program.command)
        self.kernel = program.variant.main if number is None else program.kernels[number]
        self.title = f"{self.kernel.binary.symbol} on {program.target.name}"

    @cached_property
    def steps(self) -> dict[str, KernelGraph]:
        return dict(run_passes(self.kernel.graph.job, self.program.target))

    def graph(self, view: str, after: str) -> tuple[Picture, Changes]:
        """With what that pass changed."""
        if after not in self.steps:
            raise unknown("pass", after, self.steps)
        before = [None, *self.steps.values()][list(self.steps).index(after)]
        return GRAPHS[view](f"{self.title}: {view} after {after}", self.steps[after], before, self.names)

    def picture(self, view: str, after: str | None) -> Picture:
        if view in TABLES:
            return TABLES[view](f"{self.title}: {view}", self.kernel.graph, self.names)
        if after is None:
            return GRAPHS[view](f"{self.title}: {view}", self.kernel.graph, None, self.names)[0]
        return self.graph(view, after)[0]

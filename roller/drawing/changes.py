"""Boxes of a kernel's pictures, and how a pass changed them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from roller.drawing.picture import ADDED, CHANGED, REMOVED, bold, label, small, style

_MOST_REMOVED = 12


@dataclass(eq=False)
class Box:
    title: str
    lines: list[str]
    kind: str  # of colour
    facts: dict[str, list[str]] = field(default_factory=dict)  # what a click on it shows, by heading
    identity: Any = None  # tells it from others of its title, and survives passes
    members: list[Any] = field(default_factory=list)


class Changes:
    """Marks each box against those of the picture before the pass. With none before, nothing is marked."""

    def __init__(self, before: Iterable[Box] | None) -> None:
        self._marks = before is not None
        self._unmatched: dict[Any, list[Box]] = {}
        for box in before or ():
            self._unmatched.setdefault((box.title, box.identity), []).append(box)
        self.counts: Counter[str] = Counter()
        self.boxes: dict[str, Box] = {}

    def mark(self, box: Box) -> dict[str, Any]:
        """Registers a box, and gives the attributes that identify it and show its change."""
        name = f"box{len(self.boxes)}"
        self.boxes[name] = box
        candidates = self._unmatched.get((box.title, box.identity))
        earlier = candidates.pop(0) if candidates else None
        if not self._marks or (earlier and (earlier.lines, earlier.facts) == (box.lines, box.facts)):
            return {"id": name}
        change, colour = ("changed", CHANGED) if earlier else ("added", ADDED)
        self.counts[change] += 1
        return {"id": name, "class": change, "color": colour, "penwidth": 2.5}

    def add_node(self, graph: Any, box: Box) -> str:
        marks = self.mark(box)
        lines = [bold(box.title), *(small(line, most=46) for line in box.lines)]
        text = (
            label("&#160; ".join(lines))
            if len(lines) == 2 and box.kind in ("control", "compute") and len(box.title + box.lines[0]) < 36
            else label(*lines)
        )
        graph.add_node(marks["id"], label=text, **style(box.kind) | marks)
        return str(marks["id"])

    def finish(self, graph: Any) -> str:
        """Draws what was removed, and returns the legend."""
        removed = [box for boxes in self._unmatched.values() for box in boxes]
        if removed:
            kinds = Counter(": ".join([box.title, *box.lines[:1]]) for box in removed)
            lines = [small(f"{times} × " * (times > 1) + kind, REMOVED, most=46) for kind, times in kinds.items()]
            more = small(f"and {len(lines) - _MOST_REMOVED} more", REMOVED) * (len(lines) > _MOST_REMOVED)
            text = label(bold("Removed"), *lines[:_MOST_REMOVED], more, align="left")
            graph.add_node("removed", label=text, color=REMOVED, style="rounded,dashed", **{"class": "removed"})
        self.counts["removed"] = len(removed)
        if not self._marks:
            return ""
        colours = {"added": ADDED, "changed": CHANGED, "removed": REMOVED}
        parts = [
            small(f"{self.counts[change]} {change}", colours[change], 11) for change in colours if self.counts[change]
        ]
        return small("This pass: ", size=11) + (small(" ").join(parts) or small("no change here", size=11))

"""The control graph's nodes. A body is a tuple of nodes, run in order; loops, branches and roles hold bodies.

Nodes start out acting on whole tiles. Once vectorised, each names the `elements` of one thread that it acts on.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from roller.lowering.fragments import Digits, elements, mask_of
from roller.lowering.job import Argument, Constant, Memory
from roller.ops.expr import Expr, Index, evaluate
from roller.ops.types import DataType

if TYPE_CHECKING:
    from roller.lowering.copies import CopyInstruction
    from roller.lowering.shared import Shared
    from roller.lowering.target import MatrixInstruction

Bound = tuple[Index, Index]  # holds where the first is less than the second
Elements = tuple[int, ...]


@dataclass(frozen=True)
class Register:
    """A tile held in registers, dealt to threads by the fragment of its `frame`."""

    name: str
    dtype: DataType
    frame: str
    digits: Digits = ()  # the register digits that it varies with; it is broadcast along the others

    @cached_property
    def mask(self) -> int:
        return mask_of(self.digits)

    def at(self, some: Iterable[int]) -> Elements:
        """Its own names for elements of its frame."""
        return tuple(element & self.mask for element in some)

    def words(self, some: Elements) -> int:
        """The 32-bit registers that some of its elements take."""
        return -(-len(some) * self.dtype.bits // 32)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class View:
    """A place in memory. With no memory, the offset itself is the value."""

    memory: "Memory | Shared | None"
    dimension: str  # of the coordinate graph
    limits: tuple[tuple[str, Index], ...] = ()  # dimensions that must stay below a limit
    offset: Index = 0  # this and `bounds` come from a walk of the coordinate graph
    bounds: tuple[Bound, ...] = ()
    step: Index | None = None  # of the ring, whose stage it lies in
    frame: str = ""  # of a matrix instruction's operand

    @property
    def is_global(self) -> bool:
        return isinstance(self.memory, Memory)

    @property
    def is_shared(self) -> bool:
        return self.memory is not None and not self.is_global

    def given(self, values: dict[str, Index]) -> "View":
        bounds = tuple((evaluate(x, values), evaluate(limit, values)) for x, limit in self.bounds)
        step = None if self.step is None else evaluate(self.step, values)
        return View(self.memory, self.dimension, self.limits, evaluate(self.offset, values), bounds, step, self.frame)

    def __str__(self) -> str:
        return f"{self.memory.label if self.memory else 'index'}[{self.offset}]"


Operand = Register | Constant | Argument
Use = tuple[Register, Elements]
Body = tuple["Node", ...]


@dataclass(frozen=True)
class Node:
    bodies: ClassVar[tuple[str, ...]] = ()  # the fields that hold bodies

    @property
    def reads(self) -> list[Use]:
        return []

    @property
    def writes(self) -> list[Use]:
        return []

    @property
    def operands(self) -> list[Any]:
        members = (getattr(self, f.name) for f in fields(self) if f.name not in self.bodies)
        return [x for member in members for x in (member if isinstance(member, tuple) else (member,))]

    def with_operands(self, new: Callable[[Any], Any], kind: type) -> Self:
        """The node with `new` of each member of a kind, such as each Register or each View."""
        changes: dict[str, Any] = {}
        for name in (f.name for f in fields(self)):
            member = getattr(self, name)
            if isinstance(member, kind):
                changes[name] = new(member)
            elif isinstance(member, tuple) and any(isinstance(x, kind) for x in member):
                changes[name] = tuple(new(x) if isinstance(x, kind) else x for x in member)
        return replace(self, **changes) if changes else self


@dataclass(frozen=True)
class Copy(Node):
    """Every movement of data. With no instruction, each lane loads or stores for itself."""

    source: Register | View
    destination: Register | View
    frame: str
    when: Register | None = None
    instruction: "CopyInstruction | None" = None
    elements: Elements = ()

    @property
    def reads(self) -> list[Use]:
        return [(r, r.at(self.elements)) for r in (self.source, self.when) if isinstance(r, Register)]

    @property
    def writes(self) -> list[Use]:
        return [(self.destination, self.elements)] if isinstance(self.destination, Register) else []

    @property
    def views(self) -> list[View]:
        return [end for end in (self.source, self.destination) if isinstance(end, View)]

    @property
    def is_asynchronous(self) -> bool:
        return len(self.views) == 2


@dataclass(frozen=True)
class Compute(Node):
    result: Register
    op: str
    arguments: tuple[Operand, ...] = ()
    elements: Elements = ()

    @property
    def reads(self) -> list[Use]:
        return [(r, r.at(self.elements)) for r in self.arguments if isinstance(r, Register)]

    @property
    def writes(self) -> list[Use]:
        return [(self.result, self.elements)]


@dataclass(frozen=True)
class Combine(Node):
    """Reduces `source` over a block of an axis. A sum reaches only the first wave that held a part of it."""

    result: Register
    op: str
    source: Register
    axis: str
    block: int
    partners: tuple[int, ...] = ()  # the bits of the thread number that vary within a block
    exchange: "Shared | None" = None  # for partners in other waves
    elements: Elements = ()
    within_thread: bool = False  # each thread reduces only its own parts

    @property
    def parts(self) -> Elements:
        """What to add to an element of the result to reach each of this thread's parts of its block."""
        return elements(d for d in self.source.digits if d not in self.result.digits)

    @property
    def reads(self) -> list[Use]:
        return [(self.source, tuple(element + part for element in self.elements for part in self.parts))]

    @property
    def writes(self) -> list[Use]:
        return [(self.result, self.elements)]


@dataclass(frozen=True)
class Multiply(Node):
    """Adds a matrix product to `result`. `a` gives the instruction's rows, and `b` its columns."""

    result: Register
    a: Register | View
    b: Register | View
    scale_a: Register | None = None
    scale_b: Register | None = None
    instruction: "MatrixInstruction | None" = None
    first: int = 0  # the element at which this one instruction starts
    overwrites: bool = False  # ignores what `result` held
    factor: Register | None = None  # scales what it adds; ordering turns that into work on partial sums

    def use(self, role: str) -> Use:
        """One register operand with its elements, in the instruction's order."""
        register = getattr(self, role)
        own = self.instruction.fragments["result" if role == "factor" else role].registers if self.instruction else ()
        some = register.at(elements(own, self.first))
        return register, tuple(dict.fromkeys(some)) if role == "factor" else some

    @cached_property
    def reads(self) -> list[Use]:
        roles = ["a", "b", "scale_a", "scale_b", "factor"] + ["result"] * (not self.overwrites)
        return [self.use(role) for role in roles if isinstance(getattr(self, role), Register)]

    @cached_property
    def writes(self) -> list[Use]:
        return [self.use("result")]


@dataclass(frozen=True)
class Let(Node):
    """Sets an index variable; with no value, to the coordinate in the dimension of its name."""

    variable: Expr
    value: Index | None = None


@dataclass(frozen=True)
class Loop(Node):
    variable: Expr
    start: Index
    stop: Index
    body: Body
    step: Index = 1
    copies: int = 1  # of the body in the code, each with its own test for the end
    bodies = ("body",)


@dataclass(frozen=True)
class If(Node):
    bound: Bound
    body: Body
    otherwise: Body = ()
    bodies = ("body", "otherwise")


@dataclass(frozen=True)
class Role(Node):
    """Work for some of a workgroup's waves, which count themselves from 0 within it."""

    name: str
    first_wave: int
    waves: int
    registers: int  # that each of its threads may use; 0 leaves the number alone
    body: Body
    is_lone: bool = False  # one thread of its first wave does all its work
    bodies = ("body",)


@dataclass(frozen=True)
class Ring:
    """The stages of shared memory through which operands pass, one for each step of the K loop."""

    stages: int
    fillers: int = 0  # how many signals fill a stage, and how many empty it; 0 where barriers do both
    emptiers: int = 0
    box_bytes: int = 0  # that the copy engine brings to each stage
    cluster: int = 1
    signals: "Shared | None" = field(default=None, repr=False)


@dataclass(frozen=True)
class Token(Node):
    ring: Ring
    step: Index


class Acquire(Token):
    """Waits until the stage of `step` has been released by all who read its previous contents."""


class Commit(Token):
    """Follows the copies that fill the stage of `step`."""


class Await(Token):
    """Waits until the copies before the Commit of `step` have arrived, from every thread."""


class Release(Token):
    """Follows this wave's last read of the stage of `step`."""


@dataclass(frozen=True)
class Barrier(Node):
    """Joins each group of `threads` working threads (0: all), and orders their use of shared memory."""

    threads: int = 0
    pending: int | None = None  # first waits until at most so many of this thread's asynchronous copies are under way
    publishes: bool = False  # asynchronous units will read what was written before it
    priority: int | None = None  # of this wave from here on, against the others that share its matrix unit


@dataclass(frozen=True)
class Issue(Node):
    """Starts asynchronous multiplies, as one group."""

    body: Body
    bodies = ("body",)


@dataclass(frozen=True)
class Settle(Node):
    """Waits until at most `pending` groups of multiplies are under way."""

    pending: int


@dataclass(frozen=True)
class Pin(Node):
    """Values that LLVM must neither compute later nor use earlier than here: it cannot see multiplies under way."""

    results: tuple[Use, ...]

    @property
    def reads(self) -> list[Use]:
        return list(self.results)

    @property
    def writes(self) -> list[Use]:
        return list(self.results)


@dataclass(frozen=True)
class Arrive(Node):
    """Counts this workgroup in. The last of `expected` gets 1 in `variable`, sees the others' stores and resets it."""

    variable: Expr
    counter: View
    expected: Index
    mailbox: "Shared"
    only_if_last: bool = False  # otherwise it leaves the count alone


@dataclass(frozen=True)
class AnySet(Node):
    """Sets `variable` to 1 if any of these codes, in any lane of the wave, has one of `bits` set; else to 0."""

    variable: Expr
    codes: tuple[Use, ...]
    bits: int

    @property
    def reads(self) -> list[Use]:
        return list(self.codes)


class Follow(Node):
    """Waits for the previous kernel, which may still be running. No access to global memory may come before it."""


@dataclass(frozen=True)
class Recount(Node):
    """Reads the lane's number afresh, so that no address made from it is worked out earlier and kept in registers."""

    strides: bool = False  # the same for multiples of sizes and strides


@dataclass(frozen=True)
class Turn(Node):
    """One half of the working threads waits for its turn at the matrix unit, or gives the other half its turn."""

    takes: bool


class KeepOrder(Node):
    """No instruction may be scheduled across this."""


def children(node: Node) -> Body:
    return tuple(child for name in node.bodies for child in getattr(node, name))


def every(body: Iterable[Node]) -> Iterator[Node]:
    """All nodes, each before those that it holds."""
    for node in body:
        yield node
        if node.bodies:
            yield from every(children(node))


def find[NodeT: Node](body: Iterable[Node], kind: type[NodeT]) -> list[NodeT]:
    return [node for node in every(body) if isinstance(node, kind)]


def rewrite_bodies(body: Body, rule: Callable[[Body], Iterable[Node]]) -> Body:
    """Applies `rule` to every body, innermost first."""

    def inside(node: Node) -> Node:
        changes: dict[str, Any] = {name: rewrite_bodies(getattr(node, name), rule) for name in node.bodies}
        return replace(node, **changes) if changes else node

    return tuple(rule(tuple(map(inside, body))))


def rewrite(body: Body, rule: Callable[[Node], Iterable[Node] | None]) -> Body:
    """Replaces each node, in the order in which they finish, by those that `rule` gives for it, if it gives any."""
    done: list[Node] = []
    for node in body:
        changes: dict[str, Any] = {name: rewrite(getattr(node, name), rule) for name in node.bodies}
        changed = replace(node, **changes) if changes else node
        new = rule(changed)
        done += (changed,) if new is None else new
    return tuple(done)


def substitute(body: Iterable[Node], values: dict[str, Index]) -> Body:
    """Puts expressions in for variables in the addresses and tokens of straight-line nodes."""
    return tuple(
        replace(node, step=evaluate(node.step, values))
        if isinstance(node, Token)
        else node.with_operands(lambda view: view.given(values), View)
        for node in body
    )


def issued(batch: Iterable[Multiply]) -> Body:
    """What a group reads must be in its registers before the group starts."""
    written: set[Use] = set()
    inputs: list[Use] = []
    for multiply in (group := tuple(batch)):
        inputs += [use for use in multiply.reads if use not in written]
        written.update(multiply.reads, multiply.writes)
    return Pin(tuple(inputs)), Issue(group)


def feeding(body: Body, is_wanted: Callable[[Node], bool]) -> tuple[Body, Body]:
    """Parts straight-line nodes in two: the wanted ones with all that they read from, and the rest."""
    needed: set[str] = set()
    chosen: list[Node] = []
    rest: list[Node] = []
    for node in reversed(body):
        if is_wanted(node) or any(register.name in needed for register, _ in node.writes):
            needed.update(register.name for register, _ in node.reads)
            chosen.append(node)
        else:
            rest.append(node)
    return tuple(chosen[::-1]), tuple(rest[::-1])

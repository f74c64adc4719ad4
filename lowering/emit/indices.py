"""Index expressions as instructions. What depends on sizes alone is worked out on the host and passed in."""

from collections.abc import Callable, Iterable
from functools import reduce

from roller.lowering.control import Bound
from roller.lowering.emit.builder import I32, I64, TRUE, Builder, Value, integer
from roller.lowering.symbols import is_symbol
from roller.ops.expr import Atom, Expr, Index, constant_of, highest, lowest, rejoined, terms_of

_INSTRUCTIONS = {"*": "mul", "//": "udiv", "%": "urem", "^": "xor"}


def width(*indices: Index | Atom) -> str:
    """The integer type that holds all of them."""
    ranges = [(x.low, x.high) if isinstance(x, Atom) else (lowest(x), highest(x)) for x in indices]
    return I32 if all(low >= -(2**31) and high < 2**31 for low, high in ranges) else I64


class Indices:
    def __init__(self, code: Builder, argument: Callable[[Expr], Value], load: Callable[[str, Index], Value]) -> None:
        self.code, self._argument, self._load = code, argument, load
        self.variables: dict[str, Value] = {}  # the longest-lived first
        self._version = 0

    def assign(self, name: str, value: Value) -> None:
        self.variables.pop(name, None)
        self.variables[name] = value
        self._version += 1

    def restore(self, variables: dict[str, Value]) -> None:
        self.variables = dict(variables)
        self._version += 1

    def value(self, x: Index, kind: str | None = None) -> Value:
        """Adds the terms that change least often first, so that their sum can leave a loop."""
        code, kind = self.code, kind or width(x)
        x = rejoined(x)
        ages = {name: age for age, name in enumerate(self.variables)}
        terms = sorted(
            terms_of(x), key=lambda term: max((ages.get(name, -1) for name in term[0].variables), default=-1)
        )
        total = None
        for atom, coefficient in terms:
            term = code.resize(self._atom(atom), kind, signed=atom.low < 0)
            term = term if coefficient == 1 else code.op("mul", term, coefficient)
            total = term if total is None else code.op("add", total, term)
        if total is None:
            return integer(constant_of(x), kind)
        return code.op("add", total, constant_of(x)) if constant_of(x) else total

    def holds(self, bounds: Iterable[Bound]) -> Value:
        tests = []
        for x, limit in (bound for bound in bounds if highest(bound[0]) >= lowest(bound[1])):
            kind = width(x, limit)
            tests.append(self.code.compare("slt", self.value(x, kind), self.value(limit, kind)))
        return reduce(self.code.both, tests, TRUE)

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "var" and atom.text in self.variables:
            return self.variables[atom.text]
        key = (atom, self._version)
        if key not in self.code.known:
            self.code.known[key] = self._computed(atom)
        found: Value = self.code.known[key]
        return found

    def _computed(self, atom: Atom) -> Value:
        code = self.code
        if all(map(is_symbol, atom.variables)):
            return self._argument(Expr(((atom, 1),)))
        if atom.kind == "var":
            raise LookupError(f"the variable {atom.text} has no value here")
        if atom.kind == "at":
            entry = self._load(str(atom.operands[0]), atom.operands[1])
            return code.call(I32, "llvm.umin.i32", entry, integer(atom.high))  # so that its range is true
        kind = width(atom, *atom.operands)
        operands = [self.value(operand, kind) for operand in atom.operands]
        if atom.kind in ("min", "max"):
            result = code.call(kind, f"llvm.s{atom.kind}.{kind}", *operands)
        else:
            if atom.kind in ("//", "%") and lowest(atom.operands[1]) < 1:  # LLVM may move a division out of its guard
                operands[1] = code.call(kind, f"llvm.smax.{kind}", operands[1], integer(1, kind))
            result = reduce(lambda a, b: code.op(_INSTRUCTIONS[atom.kind], a, b), operands)
        return code.resize(result, width(atom))

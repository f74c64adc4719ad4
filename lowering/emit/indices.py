"""Index expressions as instructions. What depends on sizes alone is worked out on the host and passed in."""

from collections.abc import Callable, Iterable
from functools import lru_cache, reduce

from roller.lowering.control import Bound
from roller.lowering.emit.builder import I32, I64, TRUE, Builder, Value, integer
from roller.lowering.symbols import is_symbol
from roller.ops.expr import Atom, Expr, Index, constant_of, highest, known_factor, lowest, rejoined, terms_of, variables

HIDDEN_ZERO = "hidden zero"  # while this variable exists it is added to arguments, so their multiples are made after it
_INSTRUCTIONS = {"*": "mul", "//": "udiv", "%": "urem", "^": "xor"}


def width(*indices: Index | Atom) -> str:
    """The integer type that holds all of them."""
    ranges = [(x.low, x.high) if isinstance(x, Atom) else (lowest(x), highest(x)) for x in indices]
    return I32 if all(low >= -(2**31) and high < 2**31 for low, high in ranges) else I64


@lru_cache(4096)
def _by_stride(x: Index) -> tuple[Index, list[tuple[Index, Index]]]:
    """Takes out the terms with a size or stride as a factor, as one (multiplier, factor) for each such factor."""
    multipliers: dict[Index, Index] = {}
    for atom, coefficient in terms_of(x):
        known = [f for f in atom.operands if all(map(is_symbol, variables(f)))] if atom.kind == "*" else []
        if 0 < len(known) < len(atom.operands):
            stride, multiplier = _product(known), _product(f for f in atom.operands if f not in known) * coefficient
            multipliers[stride] = multipliers.get(stride, 0) + multiplier
            x -= multiplier * stride
    common = {stride: known_factor(multiplier) for stride, multiplier in multipliers.items()}
    return x, [(multipliers[stride] // factor, stride * factor) for stride, factor in common.items()]


def _wraps_once(x: Index, divisor: Index) -> bool:
    return isinstance(divisor, int) and bool(divisor & (divisor - 1)) and highest(x) < 2 * divisor


def _product(factors: Iterable[Index]) -> Index:
    return reduce(lambda a, b: a * b, factors)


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
        x, by_stride = _by_stride(rejoined(x))
        ages = {name: age for age, name in enumerate(self.variables)}
        terms: list[tuple[Atom | Index, Index]] = [*terms_of(x), *by_stride]

        def age(term: tuple[Atom | Index, Index]) -> int:
            names = term[0].variables if isinstance(term[0], Atom) else variables(term[0])
            return max((ages.get(name, -1) for name in names), default=-1)

        total = None
        for factor, coefficient in sorted(terms, key=age):
            if isinstance(factor, Atom):
                term = code.resize(self._atom(factor), kind, signed=factor.low < 0)
            else:
                term = code.resize(self.value(factor), kind, signed=lowest(factor) < 0)
            term = term if coefficient == 1 else code.op("mul", term, self.value(coefficient, kind))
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
            argument, zero = self._argument(Expr(((atom, 1),))), self.variables.get(HIDDEN_ZERO)
            return code.op("add", argument, code.resize(zero, argument.type)) if zero else argument
        if atom.kind == "var":
            raise LookupError(f"the variable {atom.text} has no value here")
        if atom.kind == "at":
            entry = self._load(str(atom.operands[0]), atom.operands[1])
            return code.call(I32, "llvm.umin.i32", entry, integer(atom.high))  # so that its range is true
        kind = width(atom, *atom.operands)
        operands = [self.value(operand, kind) for operand in atom.operands]
        if atom.kind in ("min", "max"):
            result = code.call(kind, f"llvm.s{atom.kind}.{kind}", *operands)
        elif atom.kind in ("//", "%") and _wraps_once(*atom.operands):
            wraps, less = code.compare("uge", *operands), code.op("sub", *operands)
            result = code.resize(wraps, kind) if atom.kind == "//" else code.select(wraps, less, operands[0])
        else:
            if atom.kind in ("//", "%") and lowest(atom.operands[1]) < 1:  # LLVM may move a division out of its guard
                operands[1] = code.call(kind, f"llvm.smax.{kind}", operands[1], integer(1, kind))
            result = reduce(lambda a, b: code.op(_INSTRUCTIONS[atom.kind], a, b), operands)
        return code.resize(result, width(atom))

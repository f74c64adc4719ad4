"""Writes the text of one LLVM function. Pure instructions are numbered by value, so a repeat costs nothing."""

import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

I1, I32, I64, FLOAT = "i1", "i32", "i64", "float"


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def integer(number: int, kind: str = I32) -> Value:
    bits = int(kind[1:])
    return Value(kind, str((number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)) if bits > 1 else str(number & 1))


def real(number: float) -> Value:
    """A float constant. LLVM wants it as the bits of the equal double."""
    return Value(FLOAT, "0x" + struct.pack(">d", number).hex().upper())


def vector_of(length: int, kind: str) -> str:
    return f"<{length} x {kind}>" if length > 1 else kind


TRUE = integer(1, I1)


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.block = "entry"
        self.known: ChainMap[Any, Any] = ChainMap()  # what has been computed on every path to here
        self._count = 0

    def fresh(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def effect(self, kind: str, text: str) -> Value:
        """An instruction that must run each time."""
        if kind == "void":
            self.lines.append(text)
            return Value(kind, "")
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return Value(kind, name)

    def pure(self, kind: str, text: str) -> Value:
        for scope in self.known.maps:
            if text in scope:
                found: Value = scope[text]
                return found
        self.known.maps[0][text] = value = self.effect(kind, text)
        return value

    def op(self, name: str, a: Value, b: Value | float) -> Value:
        return self.pure(a.type, f"{name} {a}, {self._like(a, b).name}")

    def compare(self, predicate: str, a: Value, b: Value | float) -> Value:
        return self.pure(I1, f"{'f' if a.type == FLOAT else 'i'}cmp {predicate} {a}, {self._like(a, b).name}")

    def select(self, condition: Value, a: Value, b: Value | float) -> Value:
        return a if condition == TRUE else self.pure(a.type, f"select {condition}, {a}, {self._like(a, b)}")

    def cast(self, name: str, value: Value, kind: str) -> Value:
        return value if value.type == kind else self.pure(kind, f"{name} {value} to {kind}")

    def bitcast(self, value: Value, kind: str) -> Value:
        return self.cast("bitcast", value, kind)

    def resize(self, value: Value, kind: str, signed: bool = False) -> Value:
        grows = int(kind[1:]) > int(value.type[1:])
        return self.cast(("sext" if signed else "zext") if grows else "trunc", value, kind)

    def both(self, a: Value, b: Value) -> Value:
        return b if a == TRUE else a if b == TRUE else self.op("and", a, b)

    def call(self, kind: str, function: str, *arguments: Value, pure: bool = True, metadata: str = "") -> Value:
        self.declarations[function] = f"declare {kind} @{function}({', '.join(a.type for a in arguments)})"
        text = f"call {kind} @{function}({', '.join(map(str, arguments))}){metadata}"
        return self.pure(kind, text) if pure and kind != "void" else self.effect(kind, text)

    def asm(
        self, results: Sequence[str], text: str, constraints: str, *arguments: Value, pure: bool = False
    ) -> list[Value]:
        kind = "void" if not results else results[0] if len(results) == 1 else "{" + ", ".join(results) + "}"
        flags, attributes = ("", " nounwind memory(none)") if pure else (" sideeffect", " convergent")
        call = f'call {kind} asm{flags} "{text}", "{constraints}"({", ".join(map(str, arguments))}){attributes}'
        value = self.pure(kind, call) if pure else self.effect(kind, call)
        if len(results) <= 1:
            return [value] * len(results)
        return [self.effect(one, f"extractvalue {value}, {i}") for i, one in enumerate(results)]

    def vector(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        whole = Value(vector_of(len(values), values[0].type), "poison")
        for position, value in enumerate(values):
            whole = self.pure(whole.type, f"insertelement {whole}, {value}, i32 {position}")
        return whole

    def lane(self, vector: Value, position: int) -> Value:
        if not vector.type.startswith("<"):
            return vector
        return self.pure(vector.type.split(" x ")[1][:-1], f"extractelement {vector}, i32 {position}")

    def advance(self, pointer: Value, size_bytes: Value) -> Value:
        return (
            self.pure(pointer.type, f"getelementptr i8, {pointer}, {size_bytes}") if size_bytes.name != "0" else pointer
        )

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def jump(self, block: str) -> str:
        """Ends the current block, and returns its name."""
        self.lines.append(f"br label %{block}")
        return self.block

    def branch(self, condition: Value, taken: str, otherwise: str, metadata: str = "") -> str:
        self.lines.append(f"br {condition}, label %{taken}, label %{otherwise}{metadata}")
        return self.block

    def phi(self, incoming: Sequence[tuple[Value, str]]) -> Value:
        kind = incoming[0][0].type
        return self.effect(kind, f"phi {kind} " + ", ".join(f"[{value.name}, %{block}]" for value, block in incoming))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that does not run on every path to what follows it."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        if condition == TRUE:
            yield
            return
        taken, after = self.fresh("taken"), self.fresh("after")
        self.branch(condition, taken, after)
        self.start(taken)
        with self.scope():
            yield
        self.jump(after)
        self.start(after)

    @staticmethod
    def _like(model: Value, value: Value | float) -> Value:
        if isinstance(value, Value):
            return value
        return real(value) if model.type == FLOAT else integer(int(value), model.type)

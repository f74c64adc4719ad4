"""What operations and element-wise operations have in common."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from .types import data_type

type Operand = Any  # written as a Tag or a number; inside a Command, a Ref
type TypeName = Any  # written as anything that `data_type` takes; once constructed, a DataType


@dataclass(frozen=True)
class Node:
    """An immutable record, some of whose fields name other operations."""

    operand_fields: ClassVar[tuple[str, ...]] = ()
    type_fields: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in self.type_fields:
            self._set(field, data_type(getattr(self, field)))

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def named_operands(self) -> dict[str, Operand]:
        return {field: value for field in self.operand_fields if (value := getattr(self, field)) is not None}

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(self.named_operands.values())

    def with_operands(self, operands: Mapping[str, Operand]) -> Self:
        """A copy that names other operands."""
        changed = copy.copy(self)
        for field, value in operands.items():
            changed._set(field, value)
        return changed

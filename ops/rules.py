"""How operations may combine, and what each yields: all that is known before sizes are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from . import elementwise as xops
from . import operations as ops
from .errors import RollerError
from .quantization import QUANTIZED_TYPES
from .types import BF16, BOOL, FP16, FP32, INT32, SCALE_TYPES, UINT32, DataType, data_type

if TYPE_CHECKING:
    from .command import Command

_BITWISE = (xops.E_Not, xops.E_And, xops.E_Or, xops.E_Xor)
FLOAT_ONLY = (xops.E_Div, xops.E_Exp, xops.E_Tanh)


@dataclass(frozen=True)
class Value:
    """What an operation yields."""

    dtype: DataType
    uniform: bool = False  # one number for the whole launch
    batched: bool = False
    groups: int | None = None  # the offsets Tensor that cuts its rows into groups


def arithmetic_type(dtypes: Sequence[DataType]) -> DataType:
    """The type in which values of these types are combined: fp32, int32 or uint32."""
    if any(dtype.is_float for dtype in dtypes) or all(dtype is BOOL for dtype in dtypes):
        return FP32
    if INT32 in dtypes and UINT32 in dtypes:
        raise RollerError("int32 and uint32 do not mix; convert one with E_Cvt")
    return UINT32 if UINT32 in dtypes else INT32


def value_of(cmd: Command, op: ops.Operation) -> Value:
    """Checks `op` against the operations before it, and says what it yields."""
    for field, operand in op.named_operands.items():
        _check_usable(cmd, op, field, operand)
    match op:
        case ops.Tensor():
            return Value(op.dtype, batched=op.batch)
        case ops.Scalar() | ops.Literal():
            return Value(op.type, uniform=True)
        case ops.T_Load_Scalar():
            _require(cmd, op.source, (ops.Scalar, ops.Literal), "its source must be a Scalar")
        case ops.Load() | ops.SubTileTranspose():
            _require(cmd, op.source, ops.Tensor, "its source must be a Tensor")
        case ops.ScalesOf():
            quantize, source = vars(cmd.operations[op.source]), cmd.values[op.source]
            groups = source.groups if quantize["block"][0] == 1 else None  # offsets count rows, not blocks
            return replace(source, dtype=quantize["scale_type"], groups=groups)
        case ops.Store():
            return _store(cmd, op)
        case ops.BlockScale():
            return _block_scale(cmd, op)
        case ops.T_Mul():
            return _product(cmd, op)
        case ops.T_Execute():
            return _elementwise(cmd, op.op)
        case ops.Slice():
            source = _matrix(cmd, op.source)
            return source if op.rows == ops.WHOLE else replace(source, groups=None)
        case ops.Gather():
            _index(cmd, op.index, "index")
            if _matrix(cmd, op.source).batched:
                raise RollerError(f"{cmd.describe(op.source)} is a batch; rows are gathered from one matrix")
            return Value(cmd.dtype(op.source))
        case ops.BlockQuantize():
            return replace(_matrix(cmd, op.source, floats=True), dtype=op.type)
        case ops.RandomNumberGenerator():
            _seed(cmd, op.seed)
            if not cmd.values[op.seed].uniform:
                raise RollerError(f"its seed must be a Scalar or a number, not {cmd.describe(op.seed)}")
            return Value(UINT32, uniform=op.mode == "shared")
        case _:
            return Value(UINT32, uniform=True)  # Scratch and Nop: nothing may use them
    return cmd.values[op.source]


def _check_usable(cmd: Command, user: ops.Operation, field: str, operand: int) -> None:
    op = cmd.operations[cmd.source(operand)]
    if isinstance(op, ops.Store | ops.Scratch | ops.Nop):
        raise RollerError(f"{field} is {cmd.describe(operand)}, which has no value")
    if isinstance(op, ops.RandomNumberGenerator) != (field == "generator"):
        raise RollerError(f"{field} is {cmd.describe(operand)}; numbers come from E_RandomNumber(generator) alone")
    if isinstance(op, ops.Tensor) and op.name in cmd.outputs and field != "tensor":
        advice = "declare its layout first" if isinstance(user, ops.SubTileTranspose) else "use the stored value itself"
        raise RollerError(f"Tensor {op.name!r} has been stored to; {advice}")


def _require(cmd: Command, tag: int, kind: type | tuple[type, ...], rule: str) -> None:
    if not isinstance(cmd.operations[cmd.source(tag)], kind):
        raise RollerError(f"{rule}, not {cmd.describe(tag)}")


def _matrix(cmd: Command, tag: int, floats: bool = False) -> Value:
    value = cmd.values[tag]
    if value.uniform or tag in cmd.shapeless:
        raise RollerError(f"{cmd.describe(tag)} is a single number, where a matrix is needed")
    if floats and not value.dtype.is_float:
        raise RollerError(f"{cmd.describe(tag)} is {value.dtype}, where floats are needed; convert it with E_Cvt")
    return value


def _index(cmd: Command, tag: int, field: str) -> None:
    _require(cmd, tag, ops.Tensor, f"{field} must be an int32 Tensor")
    if cmd.dtype(tag) not in (INT32, UINT32) or cmd.values[tag].batched:
        raise RollerError(f"{field} must be an int32 Tensor with no batch; {cmd.describe(tag)} is {cmd.dtype(tag)}")


def _seed(cmd: Command, tag: int) -> None:
    if cmd.dtype(tag) not in (INT32, UINT32):
        raise RollerError(f"a seed must be uint32 or int32, but {cmd.describe(tag)} is {cmd.dtype(tag)}")


def _store(cmd: Command, op: ops.Store) -> Value:
    _require(cmd, op.tensor, ops.Tensor, "it stores (value, tensor), so the second must be a Tensor")
    target, tensor = cmd.source(op.tensor), cmd.values[op.tensor]
    name = cmd.describe(target)
    if target in cmd.outputs.values():
        raise RollerError(f"{name} is stored to twice; give each result a Tensor of its own")
    if target in cmd.read or target in [cmd.source(tag) for tag in (op.value, op.rows) if tag is not None]:
        raise RollerError(f"{name} is also read; store to a second Tensor (a launch may pass one array as C and D)")
    value = cmd.values[op.value]
    if value.batched != tensor.batched and not (value.uniform or op.value in cmd.shapeless):
        raise RollerError(f"{cmd.describe(op.value)} needs {name} to be declared with batch={value.batched}")
    if op.rows is not None:
        _index(cmd, op.rows, "rows")
        if _matrix(cmd, op.value).batched:
            raise RollerError(f"{cmd.describe(op.value)} is a batch; rows are scattered from one matrix")
    return tensor


def _block_scale(cmd: Command, op: ops.BlockScale) -> Value:
    data, scale = _matrix(cmd, op.data, floats=True), cmd.values[op.scale]
    if not scale.dtype.is_float:
        raise RollerError(f"{cmd.describe(op.scale)} is {scale.dtype}; declare scales as e8m0, e4m3, e5m3 or fp32")
    if data.dtype in SCALE_TYPES and scale.dtype not in (*SCALE_TYPES, FP32):
        raise RollerError(f"it takes (data, scale), but the data are {data.dtype} and the scales {scale.dtype}")
    if op.block is None and not scale.uniform:
        raise RollerError(f"{cmd.describe(op.scale)} needs a block, such as (1, 32) for A or (32, 1) for B")
    if op.block is not None:
        if scale.uniform:
            raise RollerError(f"{cmd.describe(op.scale)} is a single scale, which takes no block; leave it out")
        if _matrix(cmd, op.scale).batched and not data.batched:
            raise RollerError(f"{cmd.describe(op.scale)} is a batch, but {cmd.describe(op.data)} is not")
    return replace(data, dtype=FP32)


def _product(cmd: Command, op: ops.T_Mul) -> Value:
    a, b = _matrix(cmd, op.a, floats=True), _matrix(cmd, op.b, floats=True)
    if op.acc not in (FP32, FP16, BF16):
        raise RollerError(f"acc must be fp32, fp16 or bf16, not {op.acc}")
    if op.groups is None:
        batched = a.batched or b.batched
        return Value(op.acc, batched=batched, groups=None if batched else a.groups)
    _index(cmd, op.groups, "groups")
    if a.batched or not b.batched:
        raise RollerError(
            f"with groups, a ({cmd.describe(op.a)}) must be one matrix and b ({cmd.describe(op.b)}) have batch=True"
        )
    return Value(op.acc, groups=cmd.source(op.groups))


def _elementwise(cmd: Command, op: xops.XOp) -> Value:
    values = [cmd.values[tag] for tag in op.operands]
    groups = {value.groups for value in values} - {None}
    if len(groups) > 1:
        raise RollerError("its operands are grouped by different offsets; use one Tensor of offsets for both products")
    return Value(
        _result_type(cmd, op),
        uniform=all(value.uniform for value in values),
        batched=not groups and any(value.batched for value in values),
        groups=groups.pop() if groups else None,
    )


def _result_type(cmd: Command, op: xops.XOp) -> DataType:
    dtypes = [cmd.dtype(tag) for tag in op.operands]
    match op:
        case xops.E_Cvt():
            return data_type(op.type)
        case xops.E_StochasticRoundingCvt():
            _seed(cmd, op.seed)
            if op.type not in QUANTIZED_TYPES:
                raise RollerError(f"it rounds to floats of 8 bits or fewer, not to {op.type}")
            return data_type(op.type)
        case xops.E_RandomNumber():
            return UINT32
        case xops.E_Conditional():
            if dtypes.pop(0) is not BOOL:
                raise RollerError(f"its condition must be bool, such as `x > 0`, not {cmd.describe(op.condition)}")
            return BOOL if set(dtypes) == {BOOL} else arithmetic_type(dtypes)
    if isinstance(op, _BITWISE):
        if any(dtype.is_float for dtype in dtypes):
            raise RollerError(f"it takes bool or integers, not {' and '.join(map(str, dtypes))}; compare floats first")
        return BOOL if set(dtypes) == {BOOL} else arithmetic_type(dtypes)
    if isinstance(op, FLOAT_ONLY):
        return FP32
    common = arithmetic_type(dtypes)
    return BOOL if isinstance(op, xops.Comparison) else common

"""PyTorch: the custom ops behind `torch.compile`, and a linear layer with MX weights for inference."""

import functools
import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast
from urllib.parse import quote, unquote

import torch

from roller.data import Packed, as_packed, dequantize, in_layout, quantize
from roller.data.storing import transposed
from roller.matmul import ARGUMENT_NAMES, program_for
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.quantization import block_length, check_format
from roller.ops.types import E8M0, data_type, storage_type
from roller.runtime.plan import Plan, remember, sign

FORMAT_VERSION = 1
_FORMAT_KEY = "mx_format"
_LARGEST_ERROR = 0.25  # relative; fp4 within its scales' range stays near 0.1


class _Stored(NamedTuple):
    """What a Packed is besides its bytes."""

    shape: tuple[int, ...]
    dtype: str
    layout: Layout

    def around(self, data: torch.Tensor) -> Packed:
        return Packed(data, self.shape, self.dtype, self.layout)


def _describe(packed: Packed) -> str:
    return _description(_Stored(packed.shape, packed.dtype.name, packed.layout))


@functools.lru_cache(4096)
def _description(stored: _Stored) -> str:
    return json.dumps([stored.shape, stored.dtype, stored.layout.to_dict()])


@functools.lru_cache(4096)
def _stored(description: str) -> _Stored:
    shape, dtype, layout = json.loads(description)
    return _Stored(tuple(shape), dtype, Layout.from_dict(layout))


def _as_tensor(packed: Packed) -> torch.Tensor:
    return packed.data if isinstance(packed.data, torch.Tensor) else torch.tensor(packed.data)


def _values_as_tensor(x: Any, what: str) -> torch.Tensor:
    """Of a tensor, an array, or a Packed as `roller.load` gives it."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    packed = in_layout(as_packed(x, what=what), Layout(), what)
    return _as_tensor(packed).view(_torch_type(packed.dtype)).view(packed.shape)


_plans: dict[tuple[Any, ...], Plan] = {}  # shared by layers of one format


def _arguments(given: Sequence[Any], forms: str, options: str) -> tuple[list[Any], dict[str, Any]]:
    """Values in the order of ARGUMENT_NAMES, and the other arguments of `program_for`.

    `forms` has a field for each of the first five: empty, or the description of the Packed whose bytes it is.
    Both strings are percent-encoded, because Inductor pastes an op's arguments into the code that it writes.
    """
    values, settings = list(given), json.loads(unquote(options))
    for index, form in enumerate(map(unquote, forms.split(","))):
        values[index] = _stored(form).around(values[index]) if form else values[index]
    return values, settings


def _multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    c: torch.Tensor | None,
    alpha: float,
    beta: float,
    shape: list[int],
    out_dtype: torch.dtype,
    forms: str,
    options: str,
    number_a: float | None = None,
    number_b: float | None = None,
) -> torch.Tensor:
    scales = (number_a if scale_a is None else scale_a, number_b if scale_b is None else scale_b)
    given = (a, b, *scales, c, None, None if alpha == 1 else alpha, None if c is None else beta)
    words = sign(given, key := [forms, options, out_dtype])
    if words is None or (plan := _plans.get(tuple(key))) is None:
        values, settings = _arguments(given, forms, options)
        program = program_for(values, out_dtype, **settings)
        arguments = dict(zip(ARGUMENT_NAMES, values, strict=True))
        if list(found := program.check(arguments).new_shapes["D"]) != list(shape):
            raise RollerError(f"the product is {found}, but was traced as {shape}: pack fp4 tensors along K")
        if words is None or (plan := program.plan(arguments, ARGUMENT_NAMES)) is None:
            program(**arguments | {"D": (result := a.new_empty(shape, dtype=out_dtype))})
            return result
        remember(_plans, tuple(key), plan)
    return cast(torch.Tensor, plan((), words))


def _fake_multiply(a: torch.Tensor, *rest: Any) -> torch.Tensor:
    return a.new_empty(rest[6], dtype=rest[7])


@functools.lru_cache(4096)
def _layer_form(weight: str, scales: str, activations: str | None) -> str:
    """It is percent-encoded for the reason that `_arguments` gives."""
    return quote(json.dumps([weight, scales, activations]))


@functools.lru_cache(4096)
def _layer_format(form: str) -> tuple[_Stored, _Stored, str | None]:
    weight, scales, activations = json.loads(unquote(form))
    return _stored(weight), _stored(scales), activations


def _output_shape(x: torch.Tensor, form: str) -> tuple[int, ...]:
    in_features, out_features = _layer_format(form)[0].shape
    if not isinstance(x, torch.Tensor):
        raise RollerError(f"MXLinear takes a torch tensor, not {type(x).__name__}: roller.matmul takes other arrays")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise RollerError(f"the layer takes {in_features} features, but its input has shape {tuple(x.shape)}")
    return (*x.shape[:-1], out_features)


def _linear(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, form: str
) -> torch.Tensor:
    """Later calls reshape neither input nor output, which would cost as much as the launch."""
    given = (x, weight, scales) if bias is None else (x, weight, scales, bias, 1.0)
    words = sign(given, key := [form])
    if words is None or (plan := _plans.get(tuple(key))) is None:
        shape, (weight_form, scales_form, activations) = _output_shape(x, form), _layer_format(form)
        if not x.is_contiguous():
            return _linear(x.contiguous(), weight, scales, bias, form)
        rows = x.view(math.prod(shape[:-1]), x.shape[-1])
        values = (rows, weight_form.around(weight), scales_form.around(scales), *given[3:])
        arguments = dict(zip(("A", "B", "scaleB", "C", "beta"), values, strict=False))
        program = program_for([arguments.get(name) for name in ARGUMENT_NAMES], x.dtype, quantize_a=activations)
        if words is None or (plan := program.plan(arguments, list(arguments))) is None:
            program(**arguments, D=(result := x.new_empty(len(rows), shape[-1])))
            return result.view(shape)
        remember(_plans, tuple(key), plan := plan.returning(x, shape, data_type(x.dtype)))
    return plan((), words)  # type: ignore[no-any-return]


def _fake_linear(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(_output_shape(x, rest[-1]))


def _register(name: str, function: Any, fake: Any) -> Any:
    """Directly, since `custom_op` adds Python layers for autograd that cost several launches' time."""
    # Inductor must not change the inputs' strides: they decide which kernel runs, and whether one can.
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(f"roller::{name}", schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(f"roller::{name}", "default", function)
    torch.library.register_fake(f"roller::{name}", fake)
    return getattr(torch.ops.roller, name).default


_operator = _register("matmul", _multiply, _fake_multiply)
_linear_operator = _register("linear", _linear, _fake_linear)  # the dispatcher's time goes by the number of arguments


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_text(options: tuple[tuple[str, Any], ...]) -> str:
    return quote(json.dumps(dict(options), default=str))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_description(shape: tuple[int, ...], dtype: str, layout: Layout, identity: tuple[int, ...]) -> str:
    return quote(_description(_Stored(shape, dtype, layout)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _torch_type(name: Any) -> Any:
    return getattr(torch, storage_type(name or "fp32").numpy.name, None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _cache_transpose(layout: Layout, identity: int) -> bool:
    return layout.T is not None


def traced_transpose(packed: Packed) -> Packed:
    """What `Packed.T` does under `torch.compile`, which can guard only on a layout that it finds, not one it makes."""
    _cache_transpose(packed.layout, id(packed.layout))
    result = object.__new__(Packed)
    fields = {"data": packed.data, "shape": transposed(packed.shape), "dtype": packed.dtype, "layout": packed.layout.T}
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def can_trace(alpha: Any, beta: Any, out_dtype: Any) -> bool:
    return isinstance(alpha, int | float) and isinstance(beta, int | float) and _torch_type(out_dtype) is not None


def traced_matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    c: Any,
    alpha: float,
    beta: float,
    out_dtype: Any,
    options: dict[str, Any],
) -> torch.Tensor:
    """What `roller.matmul` does under `torch.compile`: one call of the custom op."""
    tensors, forms = [], []
    for value in (a, b, scale_a, scale_b, c):
        form = ""
        if isinstance(value, Packed):  # taking the ids has the traced code guarded on this very layout and type
            identity = (id(value.layout), id(value.dtype))
            shape = tuple(map(operator.index, value.shape))  # of Packed that vary, it would be symbolic
            form, value = _constant_description(shape, value.dtype.name, value.layout, identity), value.data
        forms.append(form)
        tensors.append(None if value is None or isinstance(value, int | float) else torch.as_tensor(value).detach())
    batches = [x.shape[0] for x in (a, b) if len(x.shape) == 3]
    sizes = [*([max(batches)] if batches else []), a.shape[-2], b.shape[-1]]
    texts = ",".join(forms), _constant_text(tuple(options.items()))
    numbers = [x if isinstance(x, int | float) else None for x in (scale_a, scale_b)]
    return cast(torch.Tensor, _operator(*tensors, alpha, beta, sizes, _torch_type(out_dtype), *texts, *numbers))


def _check_range(weight: torch.Tensor, elements: Packed, scales: Packed) -> None:
    error = (torch.as_tensor(dequantize(elements, scales, axis=1)) - weight).norm() / weight.float().norm()
    if error > _LARGEST_ERROR:
        raise RollerError(
            f"these weights are outside the range of {scales.dtype} scales on {elements.dtype}, and would be off by "
            f"{error:.0%}: use e8m0 scales"
        )


class MXLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with block-scaled weights. Its output has its input's type, or autocast's.

    `weight` and `scales` are Packed of in_features x out_features, as `roller.matmul` takes them, in any layout. With
    `activations`, such as "fp8", the input is quantised to that MX type at each call.
    """

    weight: torch.Tensor
    weight_scale: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weight: Packed, scales: Packed, bias: Any = None, activations: str | None = None) -> None:
        super().__init__()
        bias = None if bias is None else _values_as_tensor(bias, "the bias")
        if not isinstance(weight, Packed) or not isinstance(scales, Packed) or weight.ndim != 2:
            raise RollerError("MXLinear takes two Packed matrices; MXLinear.from_linear makes them from a layer")
        if bias is not None and tuple(bias.shape) != weight.shape[1:]:
            raise RollerError(f"the bias has shape {tuple(bias.shape)}, but there are {weight.shape[1]} outputs")
        if activations:
            check_format(data_type(activations), 32, E8M0, None)
        self.register_buffer("weight", _as_tensor(weight))
        self.register_buffer("weight_scale", _as_tensor(scales))
        self.register_buffer("bias", bias)
        self._set_format(_describe(weight), _describe(scales), activations and data_type(activations).name)

    def _set_format(self, weight: str, scales: str, activations: str | None) -> None:
        self.in_features, self.out_features = _stored(weight).shape
        self.activations, self._weight_form, self._scales_form = activations, weight, scales
        self._form = _layer_form(weight, scales, activations)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        dtype: str = "fp4",
        *,
        activations: str | None = None,
        target: str | None = None,
        **quantization: Any,
    ) -> "MXLinear":
        """Quantises a layer where it lies, and stores it in the form that is fastest on `target`.

        `quantization` is passed to `roller.quantize`: block, scale_type and mode.
        """
        from roller.prepare import prepare

        features = [getattr(linear, name, None) for name in ("out_features", "in_features")]
        if list(getattr(getattr(linear, "weight", None), "shape", ())) != features:
            raise RollerError(
                f"from_linear takes a torch.nn.Linear, whose weight is out_features x in_features, not {linear!r:.100}"
            )
        elements, scales = quantize(linear.weight.detach(), dtype, 1, **quantization)
        if scales.dtype is not E8M0:
            _check_range(linear.weight.detach(), elements, scales)
        weight, prepared_scales = prepare(elements.T, scales.T, target)
        assert prepared_scales is not None
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(weight, prepared_scales, bias, activations)

    def packed(self) -> tuple[Packed, Packed]:
        """The weights and their scales."""
        return _stored(self._weight_form).around(self.weight), _stored(self._scales_form).around(self.weight_scale)

    def dequantized(self) -> torch.Tensor:
        """The weights' values in fp32, out_features x in_features as in `torch.nn.Linear`."""
        weight, scales = (packed.to("cpu") for packed in self.packed())
        return torch.tensor(dequantize(weight, scales, axis=0), dtype=torch.float32, device=self.weight.device).T

    def shard(self, rank: int, ranks: int, dim: int = 0) -> "MXLinear":
        """One of equal parts, cut along the outputs (`dim` 0: concatenate the results) or the inputs (1: add them)."""
        if dim not in (0, 1):
            raise RollerError(f"dim is 0 to cut a layer's outputs, or 1 to cut its inputs, not {dim!r:.100}")
        weight, scales = self.packed()
        features, count = weight.shape[1 - dim], scales.shape[1 - dim]
        block = block_length(features, count, 32 if dim else 1)
        is_whole = ranks == 1 or count == 1  # every part keeps all these scales
        if not 0 <= rank < ranks or features % (ranks * (1 if is_whole else block or features + 1)):
            raise RollerError(
                f"{features} features with {count} scales have no part {rank} of {ranks} equal ones in whole blocks"
            )
        values, blocks = (slice(size // ranks * rank, size // ranks * (rank + 1)) for size in (features, count))
        blocks = slice(None) if is_whole else blocks
        if dim == 1:
            weight, scales, bias = weight[values], scales[blocks], None if rank else self.bias
        else:
            weight, scales, bias = (
                weight[:, values],
                scales[:, blocks],
                None if self.bias is None else self.bias[values],
            )
        return MXLinear(weight.copy(), scales.copy(), None if bias is None else bias.clone(), self.activations)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if torch.compiler.is_compiling():
            result: torch.Tensor = _linear_operator(x.detach(), self.weight, self.weight_scale, self.bias, self._form)
            return result
        buffers: Any = self._buffers  # a Module's attributes are slow to find
        return _linear(x, buffers["weight"], buffers["weight_scale"], buffers["bias"], self._form)

    def extra_repr(self) -> str:
        _, dtype, layout = _stored(self._weight_form)
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, weights={dtype}, activations={self.activations}, layout={layout}"

    # The format travels as a uint8 tensor, so that safetensors can hold a state_dict.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = json.dumps([FORMAT_VERSION, self._weight_form, self._scales_form, self.activations])
        destination[prefix + _FORMAT_KEY] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the saved type and layout with the bytes, so that weights are never read in another."""
        state = {key: _values_as_tensor(x, key) if isinstance(x, Packed) else x for key, x in state_dict.items()}
        names = [prefix + name for name in (_FORMAT_KEY, "weight", "weight_scale")]
        if absent := [name for name in names if name not in state]:
            if len(absent) < len(names):
                raise RollerError(f"the state_dict lacks {absent[0]}: an MXLinear loads only what an MXLinear saved")
        else:
            self._adopt(prefix, *(state[name] for name in names))
            del state[names[0]]
        super()._load_from_state_dict(state, prefix, *rest)

    def _adopt(self, prefix: str, text: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> None:
        try:
            version, weight_form, scales_form, activations = json.loads(bytes(text.tolist()))
            if version != FORMAT_VERSION:
                raise RollerError(f"{prefix}{_FORMAT_KEY} has version {version}, not {FORMAT_VERSION}: upgrade Roller")
            shape = _stored(weight_form).around(weight).shape
            _stored(scales_form).around(scales)
        except (TypeError, ValueError) as error:
            raise RollerError(f"{prefix}{_FORMAT_KEY} is damaged: {error}") from None
        if shape != (self.in_features, self.out_features):
            raise RollerError(f"{prefix}weight maps {shape[0]} to {shape[1]} features, but the layer is {self}")
        for name, saved in (("weight", weight), ("weight_scale", scales)):
            if (own := getattr(self, name)).shape != saved.shape:  # else the bytes stay where captured graphs read them
                setattr(self, name, own.new_empty(saved.shape))
        self._set_format(weight_form, scales_form, activations)

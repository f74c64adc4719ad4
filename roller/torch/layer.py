"""A linear layer with MX weights, for inference."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from roller.data import Packed, as_packed, dequantize, in_layout, quantize
from roller.data.packed import stored_size
from roller.data.quantizing import beside_matrix
from roller.data.tracing import is_being_traced
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.quantization import block_length, check_format, refuse_odd_blocks
from roller.ops.types import E8M0, data_type
from roller.prepare import prepare
from roller.torch.linear import block_of, eager_linear, layer_form, layer_format, linear_operator
from roller.torch.operators import describe, described, torch_type

FORMAT_VERSION = 1
_FORMAT_KEY = "mx_format"
_ACTIVATION_BLOCK = 32
_LARGEST_ERROR = 0.25  # relative; fp4 within its scales' range stays near 0.1


def _as_tensor(packed: Packed) -> torch.Tensor:
    return packed.data if isinstance(packed.data, torch.Tensor) else torch.tensor(packed.data)


def _values_as_tensor(x: Any, what: str) -> torch.Tensor:
    """Of a tensor, an array, or a Packed as `roller.load` gives it."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    packed = in_layout(as_packed(x, what=what), Layout(), what)
    return _as_tensor(packed).view(torch_type(packed.dtype)).view(packed.shape)


def _check_range(weight: torch.Tensor, elements: Packed, scales: Packed) -> None:
    error = (torch.as_tensor(dequantize(elements, scales, axis=1)) - weight).norm() / weight.float().norm()
    if error > _LARGEST_ERROR:
        raise RollerError(
            f"these weights are outside the range of {scales.dtype} scales on {elements.dtype}, and would be off by "
            f"{error:.0%}: use e8m0 scales"
        )


def _without_data(weight: torch.Tensor, dtype: str, target: str | None, quantization: Any) -> tuple[Packed, Packed]:
    """Weights and scales on the meta device, in the forms that one row of zeros gets."""
    row = quantize(np.zeros((1, weight.shape[1]), np.float32), dtype, 1, **quantization)

    def widened(column: Any) -> Packed:
        form = (len(column), len(weight)), column.dtype, column.layout
        return Packed(weight.new_empty(stored_size(*form), dtype=torch.uint8), *form)

    elements, scales = prepare(row[0].T, row[1].T, target)
    return widened(elements), widened(scales)


class MXLinear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with block-scaled weights. Its output has its input's type, or autocast's.

    `weight` and `scales` are Packed of in_features x out_features, as `roller.matmul` takes them, in any layout. With
    `activations`, such as "fp8", the input is quantised to that MX type at each call. `block` confirms the scales'
    block length along the inputs, where their shape leaves doubt.
    """

    weight: torch.Tensor
    weight_scale: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self, weight: Packed, scales: Packed, bias: Any = None, activations: str | None = None, block: int | None = None
    ) -> None:
        super().__init__()
        bias = None if bias is None else _values_as_tensor(bias, "the bias")
        if not isinstance(weight, Packed) or not isinstance(scales, Packed) or weight.ndim != 2:
            raise RollerError("MXLinear takes two Packed matrices; MXLinear.from_linear makes them from a layer")
        if bias is not None and tuple(bias.shape) != weight.shape[1:]:
            raise RollerError(f"the bias has shape {tuple(bias.shape)}, but there are {weight.shape[1]} outputs")
        scales = beside_matrix(scales)
        if block is None and scales.ndim == 2:
            refuse_odd_blocks("scales", weight.shape, scales.shape)
        self.register_buffer("weight", _as_tensor(weight))
        self.register_buffer("weight_scale", _as_tensor(scales))
        self.register_buffer("bias", bias)
        self._set_format(describe(weight), describe(scales), activations)
        if block is not None and len(scales) > 1 and block != self._block:
            raise RollerError(f"block is {block!r:.100}, but the scales' shape gives blocks of {self._block} inputs")

    @property
    def _block(self) -> int | None:
        return block_of(*layer_format(self._form)[:2])

    def _set_format(self, weight: str, scales: str, activations: str | None) -> None:
        if activations:
            check_format(data_type(activations), _ACTIVATION_BLOCK, E8M0, None)
        self.in_features, self.out_features = described(weight).shape
        self._weight_form, self._scales_form = weight, scales
        self._form = layer_form(weight, scales, activations and data_type(activations).name)

    @property
    def activations(self) -> str | None:
        return layer_format(self._form)[2]

    @activations.setter
    def activations(self, dtype: str | None) -> None:
        self._set_format(self._weight_form, self._scales_form, dtype)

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
        features = [getattr(linear, name, None) for name in ("out_features", "in_features")]
        if list(getattr(getattr(linear, "weight", None), "shape", ())) != features:
            raise RollerError(
                f"from_linear takes a torch.nn.Linear, whose weight is out_features x in_features, not {linear!r:.100}"
            )
        bias = None if linear.bias is None else linear.bias.detach().clone()
        if linear.weight.is_meta:
            return cls(*_without_data(linear.weight, dtype, target, quantization), bias, activations)
        elements, scales = quantize(linear.weight.detach(), dtype, 1, **quantization)
        if scales.dtype is not E8M0:
            _check_range(linear.weight.detach(), elements, scales)
        weight, prepared_scales = prepare(elements.T, scales.T, target)
        assert prepared_scales is not None
        return cls(weight, prepared_scales, bias, activations)

    def packed(self) -> tuple[Packed, Packed]:
        """The weights and their scales."""
        return described(self._weight_form).around(self.weight), described(self._scales_form).around(self.weight_scale)

    def dequantized(self) -> torch.Tensor:
        """The weights' values in fp32, out_features x in_features as in `torch.nn.Linear`."""
        weight, scales = (packed.to("cpu") for packed in self.packed())
        values = dequantize(weight, scales, axis=0, block=self._block)
        return torch.tensor(values, dtype=torch.float32, device=self.weight.device).T

    def shard(self, rank: int, ranks: int, dim: int = 0) -> "MXLinear":
        """One of equal parts, cut along the outputs (`dim` 0: concatenate the results) or the inputs (1: add them)."""
        if dim not in (0, 1):
            raise RollerError(f"dim is 0 to cut a layer's outputs, or 1 to cut its inputs, not {dim!r:.100}")
        weight, scales = self.packed()
        features, count = weight.shape[1 - dim], scales.shape[1 - dim]
        is_whole = ranks == 1 or count == 1  # every part keeps all these scales
        block = 1 if is_whole else block_length(features, count, 32 if dim else 1) or features + 1
        if dim and ranks > 1 and self.activations:
            block = math.lcm(block, _ACTIVATION_BLOCK)
        if not 0 <= rank < ranks or features % (ranks * block):
            raise RollerError(
                f"{features} features have no part {rank} of {ranks} equal ones in whole blocks of {block}"
            )
        values, blocks = (slice(size // ranks * rank, size // ranks * (rank + 1)) for size in (features, count))
        blocks = slice(None) if is_whole else blocks
        part = (weight[values], scales[blocks]) if dim else (weight[:, values], scales[:, blocks])
        bias = None if self.bias is None or (dim and rank) else self.bias[slice(None) if dim else values].clone()
        weight, scales = (each.copy() for each in part)
        return MXLinear(weight, scales, bias, self.activations, block_length(len(weight), len(scales), 32))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if is_being_traced():
            bias = None if self.bias is None else self.bias.detach()
            result: torch.Tensor = linear_operator(x.detach(), self.weight, self.weight_scale, bias, self._form)
            return result
        # A Module's attributes are slow to find. Assigning a Parameter moves one out of the buffers.
        own: Any = self._buffers | self._parameters if self._parameters else self._buffers
        return eager_linear(x, own["weight"], own["weight_scale"], own["bias"], self._form)

    def extra_repr(self) -> str:
        _, dtype, layout = described(self._weight_form)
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
            if not set(names[1:]) <= set(absent):
                raise RollerError(
                    f"the state_dict lacks {absent[0]}: an MXLinear loads only what an MXLinear saved, all in one "
                    "state_dict, so merge a checkpoint's shards first"
                )
            state.pop(names[0], None)  # all that is saved of a layer that is tied to another
        else:
            self._adopt(prefix, *(state[name] for name in names))
            del state[names[0]]
        super()._load_from_state_dict(state, prefix, *rest)

    def _adopt(self, prefix: str, text: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> None:
        try:
            version, weight_form, scales_form, activations = json.loads(bytes(text.tolist()))
            if version != FORMAT_VERSION:
                raise RollerError(f"{prefix}{_FORMAT_KEY} has version {version}, not {FORMAT_VERSION}: upgrade Roller")
            shape = described(weight_form).around(weight).shape
            described(scales_form).around(scales)
        except (TypeError, ValueError) as error:
            raise RollerError(f"{prefix}{_FORMAT_KEY} is damaged: {error}") from None
        if shape != (self.in_features, self.out_features):
            raise RollerError(f"{prefix}weight maps {shape[0]} to {shape[1]} features, but the layer is {self}")
        for name, saved in (("weight", weight), ("weight_scale", scales)):
            if (own := getattr(self, name)).shape != saved.shape:  # else the bytes stay where captured graphs read them
                setattr(self, name, own.new_empty(saved.shape))
        self._set_format(weight_form, scales_form, activations)

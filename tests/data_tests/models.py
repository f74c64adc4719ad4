"""Layouts and packing written the slow and obvious way, sharing nothing with the product's arithmetic."""

import numpy as np

from roller.ops.layout_steps import Spread, Transpose


def pad(x, rows, cols, fill=0):
    widths = [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % rows), (0, -x.shape[-1] % cols)]
    return np.pad(x, widths, constant_values=fill)


def lay_out(x, layout, mask=-1):
    """One matrix through a resolved layout's steps, by NumPy's pad, reshape and transpose."""
    x = np.asarray(x, np.int64)
    for step in layout.stored_chain:
        if isinstance(step, Transpose):
            x = x.T
        elif isinstance(step, Spread):
            x = pad(x[..., None], 1, step.factor, step.fill & mask).reshape(len(x), -1)
        elif (x := pad(x, *step.multiples, step.fill & mask)).size:
            digits = x.reshape(*step.rows, x.shape[1])
            digits = digits.reshape(*digits.shape[:-1], *step.cols)
            for axis, key, period in step.xors:
                index = list(np.indices(digits.shape, sparse=True))
                index[axis] = index[axis] ^ (index[key] // period % digits.shape[axis])
                digits = digits[tuple(index)]
            x = digits.transpose(step.order).reshape(x.shape)
    return x.ravel()


def bit_stream(codes, bits):
    planes = (np.asarray(codes, np.int64).reshape(-1, 1) >> np.arange(bits)) & 1
    return np.packbits(planes.astype(np.uint8).ravel(), bitorder="little")


def stored_bytes(codes, dtype, layout):
    resolved, parts = layout.resolve(dtype), [np.zeros(0, np.uint8)]
    for index in np.ndindex(codes.shape[:-2]):
        flat = lay_out(codes[index], resolved, (1 << dtype.bits) - 1)
        fill = resolved.fill % (1 << dtype.bits) if len(flat) > codes[index].size else 0
        parts.append(bit_stream(np.pad(flat, (0, -len(flat) % dtype.group), constant_values=fill), dtype.bits))
    return np.concatenate(parts)


def random_codes(seed, shape, dtype):
    return np.random.default_rng(seed).integers(0, 1 << dtype.bits, shape).astype(dtype.code_dtype)

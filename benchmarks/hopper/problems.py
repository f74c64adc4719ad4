"""Quantised Gaussian operands, and the check that a result must pass before it is timed."""

from dataclasses import dataclass
from functools import cached_property

import torch

import roller
from benchmarks.hopper.timing import copies_of

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
CHECKED_ROWS = 192


@dataclass
class Operand:
    """Lines x K, with K contiguous. `data` is bytes where there are scales."""

    kind: str
    data: torch.Tensor
    scales: torch.Tensor | None = None

    @classmethod
    def random(cls, kind, lines, k, spread=0):
        """`spread` lowers every other block of each line by that many binary orders."""
        x = torch.randn(lines, k, device="cuda")
        if kind in PLAIN:
            return cls(kind, x.to(PLAIN[kind]))
        x.view(lines, -1, 32)[:, 1::2] *= 2.0**-spread
        return cls(kind, *(part.data.view(lines, -1) for part in roller.quantize(x, kind.removeprefix("mx"), axis=1)))

    def clone(self):
        return Operand(self.kind, self.data.clone(), None if self.scales is None else self.scales.clone())

    def values(self):
        """Exactly, in float32, and with none of Roller's code."""
        if self.scales is None:
            return self.data.float()
        if self.kind == "mxfp4":
            codes = torch.stack([self.data & 15, self.data >> 4], -1).flatten(1)
            elements = torch.tensor(FP4_VALUES, device="cuda")[codes.int()]
        else:
            elements = self.data.view(torch.float8_e4m3fn).float()
        return elements * torch.exp2(self.scales.float() - 127).repeat_interleave(32, 1)

    def for_roller(self):
        """(data, scales) as `roller.matmul` takes an A."""
        if self.scales is None:
            return self.data, None
        shape = (len(self.scales), self.scales.shape[1] * 32)
        data = roller.Packed(self.data, shape, self.kind.removeprefix("mx"), roller.layouts.plain())
        return data, roller.Packed(self.scales, self.scales.shape, "e8m0", roller.layouts.plain())


class Problem:
    def __init__(self, kinds, shape, spread=0):
        self.kinds, self.shape = kinds, shape
        self.m, self.n, self.k = shape
        self.a = Operand.random(kinds[0], self.m, self.k, spread)
        b = Operand.random(kinds[1], self.n, self.k, spread)
        self.weights = [b, *(b.clone() for _ in range(copies_of(b.data.nbytes) - 1))]
        self.out_dtype = torch.float16 if kinds[0] == "fp16" else torch.bfloat16

    @cached_property
    def truth(self):
        rows = torch.linspace(0, self.m - 1, min(self.m, CHECKED_ROWS), device="cuda").long()
        a, b = self.a.values()[rows].double(), self.weights[0].values().double()
        return rows, a @ b.T, a.abs() @ b.abs().T

    def check(self, result, who):
        """Every element of rows spread over the result."""
        rows, exact, magnitudes = self.truth
        check_close(result[rows], exact, magnitudes, who)


def check_close(result, exact, magnitudes, who):
    """Allows one rounding to 16 bits, and sums as coarse as the FP8 unit's."""
    slack = 4 if who == "Humming" else 1  # it rounds partial sums to bf16
    wrong = ~((result.double() - exact).abs() <= (exact.abs() * 2**-8 + magnitudes * 2**-11) * slack)
    if wrong.any():
        raise AssertionError(f"{who} has {int(wrong.sum())} of {wrong.numel()} checked elements wrong")

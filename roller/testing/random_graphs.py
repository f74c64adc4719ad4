"""Random Commands that use the whole graph language."""

import random
from collections.abc import Collection
from dataclasses import replace

from roller import ops
from roller.ops import Command, Tag, Tensor
from roller.ops.errors import unknown
from roller.ops.layout import Layout
from roller.ops.types import data_type
from roller.prepare import layouts_for

FEATURES = (
    *("scales", "blocks", "layouts", "prepared", "prologue", "slices", "gates"),
    *("quantize", "random", "chain", "batch", "groups", "indices"),
)
_Sizes = tuple[int | None, int | None]
_FREE = (None, None)
_OUTPUT_TYPES = ("fp32", "fp32", "fp16", "bf16", "fp8", "bf8")
_MX = ("e8m0", (1, 32))  # the scales' type, and their block across and along K
_OTHER_SCALES = [("e4m3", (1, 16)), ("e8m0", (1, 128)), ("fp32", (1, 128)), ("fp32", (128, 128)), ("bf16", (3, 40))]


def random_command(seed: int, features: Collection[str] = FEATURES) -> Command:
    """A Command that depends on the seed alone: products, element-wise work and outputs, plus any of `features`.

    It takes any sizes with an even N.
    """
    for feature in features:
        if feature not in FEATURES:
            raise unknown("feature", feature, FEATURES)
    return _Builder(seed, features).build()


class _Builder:
    def __init__(self, seed: int, features: Collection[str]) -> None:
        self.rng, self.features, self.cmd = random.Random(seed), features, Command()
        self.batch = self.maybe("batch", 0.15)
        grouped = not self.batch and self.maybe("groups", 0.2)
        self.offsets = self.cmd.add(Tensor("offsets", "int32")) if grouped else None

    def maybe(self, feature: str, chance: float) -> bool:
        return self.rng.random() < chance and feature in self.features

    def tensor(
        self,
        stem: str,
        dtype: str,
        order: str = "T",
        batch: bool = False,
        sizes: _Sizes = _FREE,
        layout: Layout | None = None,
    ) -> Tag:
        tag = self.cmd.add(Tensor(f"{stem}{len(self.cmd.tensors)}", dtype, order, batch, sizes))
        if layout is not None:
            return self.cmd.add(ops.SubTileTranspose(tag, layout))
        if sizes == _FREE and dtype != "int32" and self.maybe("layouts", 0.2):
            return self.cmd.add(ops.SubTileTranspose(tag, self.rng.choice([(16, 16), (32, 8), (4, 12)]), order == "T"))
        return tag

    def operand(self, stem: str, order: str, batch: bool) -> Tag:
        if not self.maybe("scales", 0.6):
            return self.tensor(
                stem, self.rng.choice(["bf16", "fp16", "fp8", "fp32"]), self.rng.choice([order, "T", "N"]), batch
            )
        dtype = self.rng.choice(["fp4", "fp4", "fp8", "bf8", "fp6"])
        scale_type, block = self.rng.choice(_OTHER_SCALES) if self.maybe("blocks", 0.35) else _MX
        is_prepared = order == "N" and self.maybe("prepared", 0.3)
        layouts = layouts_for(self.rng.choice(["sm_90a", "gfx950"]), data_type(dtype)) if is_prepared else (None, None)
        data = self.tensor(stem, dtype, order, batch, layout=layouts[0])
        scales = self.tensor("scale", scale_type, order, batch, layout=layouts[1])
        scaled = self.cmd.add(ops.BlockScale(data, scales, block if order == "T" else block[::-1]))
        return self.cmd.add(ops.BlockScale(scaled, self.number())) if self.maybe("blocks", 0.15) else scaled

    def number(self) -> Tag:
        return self.cmd.add(ops.Scalar(f"alpha{len(self.cmd.scalars)}"))

    def twin(self, x: Tag) -> Tag:
        """An operand that is stored and scaled in the same way, in Tensors of its own. One that is computed stays."""
        match op := self.cmd.operations[x]:
            case Tensor():
                return self.cmd.add(replace(op, name=f"{op.name}_{len(self.cmd.tensors)}"))
            case ops.SubTileTranspose():
                return self.cmd.add(replace(op, source=self.twin(op.source)))
            case ops.BlockScale():
                return self.cmd.add(replace(op, data=self.twin(op.data), scale=self.twin(op.scale)))
        return x

    def other(self, x: Tag) -> Tag | float:
        """Something to combine `x` with."""
        kind = self.rng.randrange(5)
        if kind == 0:
            return self.rng.choice([0.5, -1.25, 2, 3.0])
        if kind == 1:
            return self.number()
        dtype, value = self.rng.choice(["fp32", "bf16", "fp16"]), self.cmd.values[x]
        if kind == 2:
            return self.tensor("C", dtype, self.rng.choice("TN"), value.batched)
        if kind == 3:
            return self.tensor("bias", dtype, batch=value.batched or value.groups is not None, sizes=(1, None))
        return self.tensor("column", dtype, sizes=(None, 1))

    def step(self, x: Tag) -> Tag:
        steps = [
            lambda: x + self.other(x),
            lambda: x * self.other(x),
            lambda: self.other(x) - x,
            lambda: x / (abs(x * self.other(x)) + 1.0),
            lambda: ops.maximum(x, self.other(x)) + 0.25 * x,
            lambda: ops.clamp(x, -1.5, 2.0),
            lambda: ops.where((x > self.other(x)) | ~(x >= -1.0), x, -0.5 * x),
            lambda: self.rng.choice([ops.relu, ops.gelu, ops.silu, ops.sigmoid, ops.tanh])(x),
            lambda: self.cmd.add(ops.E_Cvt(x, self.rng.choice(_OUTPUT_TYPES))),
        ]
        return self.rng.choice(steps)()

    def product(self, a: Tag) -> Tag:
        batch = self.offsets is not None or (self.batch and self.rng.random() < 0.7)
        b = self.operand("B", "N", batch)
        x = self.cmd.add(ops.T_Mul(a, b, groups=self.offsets))
        if self.maybe("gates", 0.2):
            gate = ops.T_Mul(self.twin(a) if self.rng.random() < 0.5 else a, self.twin(b), groups=self.offsets)
            x = ops.silu(self.cmd.add(gate)) * x
        if self.maybe("slices", 0.2):
            x = ops.silu(x[:, 0::2]) * x[:, 1::2]
        for _ in range(self.rng.randrange(4)):
            x = self.step(x)
        return x

    def quantized(self, x: Tag) -> Tag:
        mode = self.rng.choice(["floor", "rceil", "even", "ceil"])
        return self.cmd.add(ops.BlockQuantize(x, self.rng.choice(["fp4", "fp8"]), mode=mode))

    def store(self, x: Tag, dtype: str, rows: Tag | None = None) -> None:
        order = self.rng.choice("TN") if data_type(dtype).bits >= 8 else "T"
        self.cmd.add(ops.T_Store_Tiled(x, self.tensor("D", dtype, order, self.cmd.values[x].batched), rows))

    def build(self) -> Command:
        cmd, rng = self.cmd, self.rng
        x = self.operand("A", "T", self.batch)
        if not self.batch and self.maybe("indices", 0.2):
            x = cmd.add(ops.Gather(x, self.tensor("index", "int32")))
        if self.maybe("prologue", 0.2):
            x = cmd.add(ops.E_Cvt(self.step(x), "bf16"))
        x = self.product(x) if self.offsets is not None or rng.random() < 0.9 else self.step(x)
        if self.maybe("chain", 0.25):
            q = self.quantized(x) if self.maybe("quantize", 0.5) else None
            x = self.product(cmd.add(ops.E_Cvt(x, "bf16") if q is None else ops.BlockScale(q, q.scales, (1, 32))))
        if rng.random() < 0.2:
            self.store(self.step(x), rng.choice(_OUTPUT_TYPES))
        if self.maybe("quantize", 0.15):
            q = self.quantized(x)
            self.store(q, q.dtype.name)
            self.store(q.scales, "e8m0")
        elif self.maybe("random", 0.1):
            generator = cmd.add(ops.RandomNumberGenerator(cmd.add(ops.Scalar("seed", "uint32"))))
            self.store(cmd.add(ops.E_StochasticRoundingCvt(x, cmd.add(ops.E_RandomNumber(generator)), "fp8")), "fp8")
        else:
            scatter = not self.batch and self.maybe("indices", 0.15)
            self.store(x, rng.choice(_OUTPUT_TYPES), self.tensor("rows", "int32") if scatter else None)
        return cmd

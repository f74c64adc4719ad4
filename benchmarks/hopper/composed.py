"""Composed graphs: a fused epilogue, grouped rows, and a last wave that is nearly empty."""

from functools import partial
from statistics import median

import torch

import roller
from benchmarks.hopper import contenders
from benchmarks.hopper.problems import Operand, Problem, check_close
from benchmarks.hopper.timing import microseconds
from roller.ops import BlockScale, Command, SubTileTranspose, T_Mul, T_Store_Tiled, Tensor, gelu, relu, silu

EXPERTS, HIDDEN = 32, 2880
ACTIVATIONS = {
    "none": (None, None),
    "bias + ReLU": (relu, torch.relu),
    "bias + SiLU": (silu, torch.nn.functional.silu),
    "bias + GELU": (gelu, partial(torch.nn.functional.gelu, approximate="tanh")),
}


def _layer(activation):
    cmd = Command()
    y = cmd.add(Tensor("X", "bf16")) @ cmd.add(Tensor("W", "bf16", "N"))
    y = activation(y + cmd.add(Tensor("bias", "bf16"))) if activation else y
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "bf16"))))
    return roller.compile(cmd)


def epilogues():
    problem, bias = Problem(("bf16", "bf16"), (4096,) * 3), torch.randn(4096, device="cuda").bfloat16()
    rows, exact, magnitudes = problem.truth
    calls = {}
    for name, (ours, theirs) in ACTIVATIONS.items():
        layer = partial(_layer(ours), X=problem.a.data, **{"bias": bias} if ours else {})
        calls[name] = [partial(layer, W=b.data.T) for b in problem.weights]
        check_close(calls[name][0]()[rows], theirs(exact + bias) if ours else exact, magnitudes, name)
    rounds = [{name: microseconds(own) for name, own in calls.items()} for _ in range(5)]
    times = {name: median(one[name] for one in rounds) for name in calls}
    for name, time in times.items():
        print(f"bf16 4096^3, epilogue {name:12} {time:8.1f} us  {time / times['none'] - 1:+.1%}")


def _experts(weights, scales):
    cmd = Command()
    w, s = (
        cmd.add(SubTileTranspose(cmd.add(Tensor(name, packed.dtype, "N", batch=True)), packed.layout))
        for name, packed in (("W", weights), ("scales", scales))
    )
    x, offsets = cmd.add(Tensor("X", "bf16")), cmd.add(Tensor("offsets", "int32"))
    y = cmd.add(T_Mul(x, cmd.add(BlockScale(w, s, (32, 1))), groups=offsets))
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "bf16"))))
    return cmd


def grouped():
    stacked = Operand.random("mxfp4", EXPERTS * HIDDEN, HIDDEN)
    values = stacked.values().view(EXPERTS, HIDDEN, HIDDEN)
    plain = [
        roller.Packed(part.data, (EXPERTS, HIDDEN, part.shape[1]), part.dtype, roller.layouts.plain()).T
        for part in stacked.for_roller()
    ]
    ours = [roller.prepare(*plain) for _ in range(2)]
    theirs = [contenders.humming_layer("mxfp4", values.bfloat16(), num_experts=EXPERTS) for _ in range(2)]
    for rows in (64, 8192):
        popularity = torch.rand(EXPERTS, generator=torch.Generator().manual_seed(rows)) + 0.05
        chosen = torch.multinomial(popularity, rows, True, generator=torch.Generator().manual_seed(0))
        counts = torch.bincount(chosen, minlength=EXPERTS)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).cuda()
        x = torch.randn(rows, HIDDEN, device="cuda").bfloat16()
        pairs = list(zip(x.float().split(counts.tolist()), values, strict=True))
        exact, magnitudes = (torch.cat([f(a) @ f(w).T for a, w in pairs]) for f in (torch.clone, torch.abs))
        layers = [contenders.humming_call(layer, rows, "grouped_contiguous") for layer in theirs]
        calls = {"Humming": [partial(layer, x, expert_layout=offsets) for layer in layers]}
        program = partial(roller.compile(_experts(*ours[0])), X=x, offsets=offsets.int())
        calls["Roller"] = [partial(program, W=w, scales=s) for w, s in ours]
        times = {}
        for name, own in calls.items():
            check_close(own[0](), exact, magnitudes, name)
            times[name] = microseconds(own)
            print(
                f"grouped, {rows:4} rows: {times[name]:8.1f} us  {times['Humming'] / times[name]:.2f}x Humming  {name}"
            )


def last_wave():
    """Shapes with a few more 128 x 256 tiles than an H100 has multiprocessors."""
    whole_tiles = {"mac_m": 128, "mac_n": 256, "persistent": False, "workgroup_cluster_size_x": 1}
    for shape in ((2176, 2048, 8192), (896, 4864, 8192), (1280, 3584, 4096)):
        problem, times = Problem(("bf16", "bf16"), shape), []
        for parameters in ({}, whole_tiles):
            calls = contenders.ours(problem, **parameters)
            problem.check(calls[0](), "Roller")
            times.append(microseconds(calls))
        tiles = shape[0] // 128 * (shape[1] // 256)
        print(
            f"{tiles} tiles, {shape}: default {times[0]:.1f} us, a tile each {times[1]:.1f}, {times[1] / times[0]:.2f}x"
        )

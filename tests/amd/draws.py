"""Seeded draws of a GEMM, its sizes and its parameters."""

import random

from roller.lowering import targets
from roller.lowering.parameters import LOAD_PATHS, STORE_PATHS
from roller.ops import layouts
from roller.ops.layout import Layout
from roller.ops.types import data_type
from roller.testing.layouts import random_layout
from tests.lowering.gemms import gemm

TARGETS = ("gfx950", "gfx1250", "gfx942", "gfx950", "gfx1201", "gfx1250", "gfx90a", "gfx950")
NARROW = ("fp4", "fp4", "fp8", "bf8", "fp6", "bf6")
WIDE = ("bf16", "fp16", "fp32", "fp8_fnuz", "bf8_fnuz")


def _operand(rng, kind, order, side):
    dtype, options = data_type(kind.removeprefix("mx")), {}
    if rng.random() < 0.25:
        layout = rng.choice([random_layout(rng.randrange(1000), group=dtype.group), Layout((16,), (32,), (0, 2, 1, 3))])
        options["layout"] = layout
    if kind.startswith("mx") and order == "TN"[side] and rng.random() < 0.4:
        options["scale_layout"] = rng.choice(
            [layouts.gfx950_scales(), (32, 8, 4), (64, 4, 2), layouts.gfx1250_scales()]
        )
    return options


def _parameters(rng, target, is_scaled):
    table = targets.target(target)
    paths = [path for path in LOAD_PATHS if path != "TDMToLDS" or target == "gfx1250"]
    choices = [
        {"mac_m": rng.choice([16, 32, 48, 64, 96, 128]), "mac_n": rng.choice([32, 64, 96, 128])},
        {"mac_k": rng.choice([32, 64, 96, 128, 256, 384])},
        {"wave_m": rng.choice([16, 32]) if table.wave_size == 64 else 16},
        {"workgroup_size_x": table.wave_size * rng.choice([1, 2, 3, 4]), "workgroup_size_y": rng.choice([1, 2])},
        {"swap_operands": rng.random() < 0.5},
        {"stages": rng.randint(1, 4)},
        {"load_path_a": rng.choice(paths)},
        {"load_path_b": rng.choice(paths)},
        {"store_path": rng.choice(STORE_PATHS)},
        {"split_store_tile_into_wave_blocks": True},
        {"k_pack": rng.randint(1, 2)},
        {rng.choice(["pad_a", "pad_b"]): rng.choice([(-1, -1), (1024, 32), (96, 12), (256, 8), (1024, -1)])},
        {"lds_swizzle_mode": rng.choice(["None", "Swizzle"])},
        {"unroll_k": rng.randint(2, 3)},
        rng.choice([{"prefetch": False}, {"prefetch_in_flight": rng.randint(1, 3)}, {"ping_pong": True}]),
        {"prefetch_lds_factor": rng.randint(0, 3)},
        {"prefetch_mix_mem_ops": False},
        {"workgroup_mapping_dim": rng.randint(0, 1), "workgroup_mapping_value": rng.randint(1, 5)},
        rng.choice([{"workgroups_per_cu": 2}, {"workgroup_size_z": 2}]),
        rng.choice(
            [
                {"loop_over_tiles": rng.randint(2, 3)},
                {"stream_k": rng.choice(["standard", "two_tile"]), "num_wgs": rng.randint(2, 5)},
                {"split_k": 3},
            ]
        ),
    ]
    if is_scaled:
        choices += [{f"load_scale_path_{side}": rng.choice(paths)} for side in "ab"]
        choices += [{"swizzle_scale": rng.random() < 0.7}, {"prefetch_scale": rng.random() < 0.5}]
    if table.max_cluster > 1:
        choices.append({"workgroup_cluster_size_x": rng.randint(1, 3), "workgroup_cluster_size_y": rng.randint(1, 2)})
    return {name: value for some in rng.sample(choices, rng.randint(1, 5)) for name, value in some.items()}


def draw(seed):
    """The Command, target, sizes and parameters."""
    rng, target = random.Random(seed), TARGETS[seed % len(TARGETS)]
    is_scaled = rng.random() < 0.5
    kinds = [("mx" + rng.choice(NARROW) if is_scaled else rng.choice(NARROW + WIDE * 2)) for _ in "ab"]
    if not is_scaled and rng.random() < 0.6:
        kinds[1] = kinds[0]
    orders = rng.choice(["TN", "TN", "NT", "NN", "TT"])
    of_a, of_b = (_operand(rng, kinds[side], orders[side], side) for side in (0, 1))
    scales = rng.choice([{}, {}, {}, {"block": 16}, {"block": 16, "scale_type": "e4m3"}, {"scale_type": "e5m3"}])
    out = rng.choice(["fp32", "fp32", "bf16", "fp8"])
    cmd = gemm(*kinds, orders, out, rng.choice("TN"), of_a, of_b, **scales)
    if rng.random() < 0.6:
        sizes = (rng.choice([64, 160, 256]), rng.choice([64, 96, 192]), rng.choice([128, 512, 768, 1280]))
    else:
        sizes = (rng.randint(1, 150), rng.randint(1, 150), rng.choice([rng.randint(1, 400), 32 * rng.randint(1, 20)]))
    return cmd, target, sizes, _parameters(rng, target, is_scaled)

"""Each parameter changes the code in its own way, keeps the result right, and is refused where it could do nothing."""

import dataclasses
import re
from pathlib import Path

import pytest

import roller
from roller.lowering.amd.listing import main_loop
from roller.lowering.parameters import Parameters
from roller.lowering.symbols import Symbols
from roller.ops import layouts
from roller.testing import check
from tests.lowering.gemms import gemm

SIZES = (128, 128, 1024)
TILE = {"mac_m": 64, "mac_n": 64, "workgroup_size_y": 2, "split_k": 1}
WIDE_TILE = {"mac_m": 128, "mac_n": 128}  # each wave has 64 rows of scales


class Built:
    """A checked GEMM, with its main loop's text."""

    def __init__(self, kind="bf16", target="gfx950", sizes=SIZES, command=None, **parameters):
        lanes = 32 if target.startswith("gfx12") else 64
        parameters = TILE | {"workgroup_size_x": 2 * lanes} | parameters
        sized = dict(zip("MNK", sizes, strict=True))
        self.program = roller.compile(command or gemm(kind), target, sizes=sized, emulate=True, **parameters)
        check(self.program, sizes=sizes)
        self.stats, self.assembly = self.program.stats, self.program.assembly
        self.loop = "\n".join(main_loop(self.assembly))

    def count(self, pattern):
        return len(re.findall(pattern, self.loop))

    def ran(self, opcode):
        return sum(n for _, run in self.program.last_run for name, n in run.opcodes.items() if re.match(opcode, name))

    def tiles(self):
        """The (m, n) tile of each workgroup, by the kernel's coordinate graph."""
        program, graph = self.program, self.program.variant.main.graph
        value = Symbols(program.command, program.described_call, 1).value
        walks = [graph.coordinates.walk({"workgroup": number}) for number in range(value(graph.workgroups))]
        walks = [graph.coordinates.walk({"workgroup": n, "patch": value(walk["team"])}) for n, walk in enumerate(walks)]
        return [(value(walk["m.tile"]), value(walk["n.tile"])) for walk in walks]


def test_tiles_and_waves():
    built = Built(mac_m=96, mac_n=64, mac_k=32, wave_m=32, wave_n=32, wave_k=16, workgroup_size_x=192)
    assert built.count("v_mfma_f32_32x32x16_bf16") == built.stats["loop_matrix"] == 2
    assert built.program.variant.main.launch.threads == 384


def test_waves_that_share_k_find_one_another_beside_an_odd_number_of_others():
    built = Built(mac_m=48, workgroup_size_x=192, workgroup_size_z=2, sizes=(50, 64, 128))
    assert built.program.variant.main.launch.threads == 768


@pytest.mark.parametrize(
    ("target", "path", "present", "absent"),
    [
        ("gfx950", "BufferToVGPR", r"buffer_load_dwordx4 v\[", "ds_"),
        ("gfx950", "GlobalToVGPR", "global_load_dwordx4", "ds_|buffer_"),
        ("gfx950", "BufferToLDSViaVGPR", r"(?s)ds_write_b128.*buffer_load_dwordx4 v\[", " lds"),
        ("gfx950", "GlobalToLDSViaVGPR", "(?s)ds_write_b128.*global_load_dwordx4", "buffer_"),
        ("gfx950", "BufferToLDS", "buffer_load_dwordx4 .* lds", "ds_write"),
        ("gfx942", "BufferToLDS", "buffer_load_dword .* lds", "ds_write"),
        ("gfx1250", "BufferToLDS", "global_load_async_to_lds_b128", "ds_store"),
        ("gfx1250", "TDMToLDS", "tensor_load_to_lds", "ds_store|global_load|buffer_"),
    ],
)
def test_load_paths(target, path, present, absent):
    built = Built(target=target, sizes=(70, 130, 200), load_path_a=path, load_path_b=path)
    assert built.count(present) and not built.count(absent)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [("BufferToVGPR", r"buffer_load_ushort v\d+"), ("BufferToLDSViaVGPR", "ds_write"), ("BufferToLDS", "dword .* lds")],
)
def test_scale_paths(path, pattern):
    built = Built("mxfp4", load_scale_path_a=path, load_scale_path_b=path)
    assert built.count(pattern) >= 2 and bool(built.count("ds_read_u16")) == ("LDS" in path)


def test_tensor_copies_take_six_bit_values_and_scales_too():
    paths = {f"load_{what}path_{side}": "TDMToLDS" for what in ("", "scale_") for side in "ab"}
    built = Built(target="gfx1250", command=gemm("mxfp6", orders="TT"), sizes=(70, 64, 384), **paths)
    assert built.count("tensor_load_to_lds") == built.stats["loop_loads_to_lds"] >= 4 and not built.stats["loop_loads"]


@pytest.mark.parametrize("through", ["", "ViaLDS"])
@pytest.mark.parametrize("kind", ["Buffer", "Global"])
def test_store_paths(through, kind):
    built = Built(sizes=(70, 136, 128), store_path=f"VGPRToGlobalMemory{through}With{kind}")
    assert built.ran(f"{kind.lower()}_store") == built.ran("(buffer|global)_store") > 0
    assert bool(built.ran("ds_write")) == bool(through)


def test_wave_blocks_are_stored_without_barriers():
    whole, by_wave = (
        Built(store_path="VGPRToGlobalMemoryViaLDSWithBuffer", split_store_tile_into_wave_blocks=split)
        for split in (False, True)
    )
    assert by_wave.ran("ds_write") and by_wave.ran("s_barrier") < whole.ran("s_barrier")


@pytest.mark.parametrize(
    ("target", "kind"), [("gfx942", "fp16"), ("gfx942", "fp8_fnuz"), ("gfx90a", "fp32"), ("gfx950", "mxfp4")]
)
def test_k_pack_is_the_width_of_lds_reads(target, kind):
    for k_pack in (1, 2):
        built = Built(kind, target, k_pack=k_pack)
        assert set(re.findall(r"ds_read2?\w*_b(\d+)", built.loop)) == {str(64 * k_pack)}
        assert built.stats["bank_conflicts"] == 0 or (k_pack, target) == (1, "gfx950")


@pytest.mark.parametrize(
    ("target", "kind", "opcode"),
    [
        ("gfx950", "bf16", "ds_read_b64_tr_b16"),
        ("gfx950", "fp8", "ds_read_b64_tr_b8"),
        ("gfx950", "fp4", "ds_read_b64_tr_b4"),
        ("gfx1250", "fp16", "ds_load_tr16_b128"),
        ("gfx1250", "bf8", "ds_load_tr8_b64"),
        ("gfx1250", "fp4", "ds_load_tr4_b64"),
    ],
)
def test_operands_that_run_across_k_are_read_transposed(target, kind, opcode):
    built = Built(target=target, command=gemm(kind, orders="NT"))
    assert built.count(opcode) == built.stats["loop_lds_reads"] and not built.stats["loop_lds_writes"]


def test_swizzle_and_padding_each_remove_bank_conflicts():
    plain, swizzled = (Built(target="gfx1201", lds_swizzle_mode=mode, stages=1) for mode in ("None", "Swizzle"))
    padded = Built(target="gfx1201", lds_swizzle_mode="None", stages=1, pad_a=(128, 16), pad_b=(-1, -1))
    assert plain.stats["bank_conflicts"] > 0 == swizzled.stats["bank_conflicts"] == padded.stats["bank_conflicts"]
    assert padded.stats["lds_bytes"] == plain.stats["lds_bytes"] * 9 // 8 and plain.stats["lds_bytes"] == 16384
    assert swizzled.stats["lds_bytes"] == plain.stats["lds_bytes"]


@pytest.mark.parametrize(("target", "path"), [("gfx950", "BufferToLDS"), ("gfx1250", "TDMToLDS")])
def test_padding_with_loads_straight_to_lds(target, path):
    plain, padded = (Built(target=target, load_path_a=path, pad_a=pad, stages=2) for pad in ((0, 0), (1024, 128)))
    assert padded.stats["lds_bytes"] == plain.stats["lds_bytes"] + 2 * 7 * 128


def test_swizzle_scale_trades_byte_loads_for_wide_ones_and_lane_swaps():
    direct = WIDE_TILE | {"load_scale_path_a": "BufferToVGPR", "load_scale_path_b": "BufferToVGPR"}
    narrow, wide = (Built("mxfp4", swizzle_scale=on, **direct) for on in (False, True))
    assert (narrow.count("buffer_load_ubyte"), narrow.count("permlane")) == (16, 0)
    assert wide.count(r"buffer_load_dword v\d+") == 4 and wide.count("v_permlane16_swap") and wide.count("v_permlane32")
    deeper = Built("mxfp4", swizzle_scale=True, swizzle_k=8, **direct)
    assert deeper.count("buffer_load_dwordx2") == 2
    fewer_rows = Built("mxfp4", swizzle_scale=True, swizzle_m=32, swizzle_k=4, **direct)
    assert (fewer_rows.count("buffer_load_ushort"), fewer_rows.count(r"buffer_load_dword v\d+")) == (4, 2)


@pytest.mark.parametrize("layout", [(64, 4, 4), layouts.gfx950_scales()], ids=str)
def test_pre_swizzled_scales_need_no_lane_swaps(layout):
    built = Built(command=gemm("mxfp4", scale_layout=layout), swizzle_scale=True, **WIDE_TILE)
    assert built.count("ds_read_b32") == 4 and not built.count("permlane|ds_read_u")


@pytest.mark.parametrize("parameters", [{"pad_a": (128, 16)}, {"workgroups_per_cu": 2, "mac_m": 128, "mac_n": 128}])
def test_the_default_tile_leaves_room_in_lds(parameters):
    stats = roller.compile(gemm("fp16"), "gfx90a", **parameters).stats
    assert 16384 < stats["lds_bytes"] * parameters.get("workgroups_per_cu", 1) <= 65536


def test_the_default_tile_suits_swizzle_scale():
    program = check(gemm("mxfp4"), "gfx950", sizes=(20, 20, 256), emulate=True, swizzle_scale=True).program
    assert "v_permlane32_swap" in program.variants[0].main.binary.assembly


def test_unroll_k_repeats_the_body_and_adds_a_tail_only_if_one_may_be_needed():
    once, even, odd = Built(), Built(unroll_k=4), Built(unroll_k=3)
    each = once.stats["loop_matrix"]
    assert (even.stats["loop_matrix"], even.assembly.count("v_mfma")) == (4 * each, 4 * each)
    assert (odd.stats["loop_matrix"], odd.assembly.count("v_mfma")) == (3 * each, 4 * each)


def loads_left_pending(built):
    return [int(number) for number in re.findall(r"vmcnt\((\d+)\)", built.loop)]


@pytest.mark.parametrize("path", ["BufferToLDS", "BufferToLDSViaVGPR"])
def test_prefetch_keeps_tiles_in_flight(path):
    paths, loads_for_a_tile = {"load_path_a": path, "load_path_b": path}, 4
    assert min(loads_left_pending(Built(prefetch=False, **paths))) == 0
    for tiles in (2, 4):
        pending = loads_left_pending(Built(prefetch_in_flight=tiles, **paths))
        assert (tiles - 2) * loads_for_a_tile < min(pending) and max(pending) < tiles * loads_for_a_tile


def test_stages():
    assert [Built(stages=stages).stats["lds_bytes"] for stages in (1, 4)] == [16384, 65536]


def test_prefetch_lds_factor_is_the_share_of_reads_made_a_step_early():
    for factor, early in ((0, 0), (1, 8), (4, 2)):
        built = Built(prefetch_lds_factor=factor)
        assert built.loop.rpartition("s_barrier")[2].count("ds_read") == early and built.count("ds_read") == 8


def test_prefetch_scale_reads_scales_a_step_early():
    for on in (False, True):
        built = Built("mxfp4", prefetch_scale=on)
        assert built.loop.rpartition("s_barrier")[2].count("ds_read_u16") == 4 * on


def test_prefetch_mix_mem_ops_spreads_memory_operations_among_the_multiplies():
    def runs_of_multiplies(mixed):
        lines = Built(prefetch_mix_mem_ops=mixed, **WIDE_TILE).loop.splitlines()
        kinds = "".join("m" if "mfma" in x else "-" for x in lines if re.match("v_mfma|ds_|buffer_", x))
        return len(re.findall("m+", kinds))

    assert runs_of_multiplies(False) <= 3 and runs_of_multiplies(True) > 12


def test_ping_pong_parts_the_loop_into_a_phase_of_copies_and_one_of_multiplies():
    built = Built(ping_pong=True, workgroup_size_x=256, sizes=(130, 70, 320), loop_over_tiles=2)
    copying, multiplying = built.loop.split("s_barrier")[:2]
    assert "mfma" not in copying and not re.search("ds_|buffer_", multiplying) and "s_setprio 1" in multiplying


def test_workgroup_mapping():
    """rocRoller's example: 6 x 8 tiles in bands of 4."""
    order = {"sizes": (384, 512, 64), "workgroup_remap_xcc": False, "workgroup_mapping_value": 4}
    tiles = Built(workgroup_mapping_dim=0, **order).tiles()
    assert [tiles.index((0, n)) for n in range(8)] == list(range(0, 32, 4))
    assert [tiles.index((4, n)) for n in range(8)] == list(range(32, 48, 2))
    assert Built(workgroup_mapping_dim=1, **order).tiles()[:6] == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1)]


def test_presets_order_workgroups_as_cks_spatially_local_partitioner():
    """Eight groups take turns. Each works through a run of tiles, down bands of four rows and then along them."""
    rows, cols = 7, 5
    in_bands = [(m, n) for first in range(0, rows, 4) for n in range(cols) for m in range(rows)[first : first + 4]]
    by_group = [number for group in range(8) for number in range(group, rows * cols, 8)]
    program = Built("mxfp4", sizes=(rows * 64, cols * 64, 256), preset="ck_async_64x128x256")
    assert [program.tiles()[number] for number in by_group] == in_bands


@pytest.mark.parametrize(("asked", "workgroups"), [(False, 9), (True, 5), (4, 3)])
def test_loop_over_tiles(asked, workgroups):
    built = Built(sizes=(192, 192, 128), loop_over_tiles=asked)
    assert built.program.last_run[0][1].waves == 4 * workgroups


@pytest.mark.parametrize(("path", "opcode"), [("BufferToLDS", "cluster_load_async"), ("TDMToLDS", "tensor_load")])
def test_clusters(path, opcode):
    sizes = {"workgroup_cluster_size_x": 2, "workgroup_cluster_size_y": 2, "workgroup_remap_xcc": False}
    built = Built(target="gfx1250", sizes=(130, 200, 128), load_path_a=path, load_path_b=path, **sizes)
    assert built.program.variant.main.launch.cluster == 4 and ".cluster_dims" in built.assembly and built.count(opcode)
    assert built.tiles()[:4] == [(0, 0), (1, 0), (0, 1), (1, 1)]


def test_workgroups_per_cu_shares_out_lds_and_registers():
    for sharing in (1, 2, 4):
        stats = roller.compile(gemm("bf16"), "gfx950", workgroups_per_cu=sharing).stats
        assert 80 * 1024 < stats["lds_bytes"] * sharing * 2 <= 320 * 1024 and stats["occupancy"] == sharing


@pytest.mark.parametrize(
    ("kind", "target", "parameters", "message"),
    [
        ("bf16", "gfx950", {"prefetch": False, "prefetch_in_flight": 2}, "prefetch_in_flight needs prefetch"),
        ("bf16", "gfx950", {"prefetch_in_flight": 3, "stages": 2, "mac_m": 64}, "stages must be 3 or 4"),
        ("bf16", "gfx950", {"prefetch_scale": True}, "needs block scales"),
        ("mxfp4", "gfx950", {"swizzle_m": 32}, "swizzle_m needs swizzle_scale=True"),
        ("mxfp8", "gfx942", {"swizzle_scale": True}, "needs scales that the matrix unit applies"),
        ("bf16", "gfx950", {"load_path_a": "BufferToVGPR", "pad_a": (256, 16)}, "pad_a needs a load_path_a through"),
        ("bf16", "gfx950", {"load_path_a": "BufferToLDS", "pad_a": (96, 16)}, "cannot load 'A'"),
        ("bf16", "gfx950", {"pad_a": (256, 3)}, "multiples of 2 bytes"),
        ("bf16", "gfx950", {"pad_a": (256, 0)}, "pads nothing"),
        ("bf16", "gfx950", {"pad_a": 16}, r"must be \(run, pad\)"),
        ("fp16", "gfx942", {"k_pack": 2, "mac_k": 16}, "choose a larger mac_k"),
        ("fp6", "gfx950", {"load_path_b": "BufferToLDS"}, "cannot load 'B'"),
        ("bf16", "gfx950", {"ping_pong": True, "stages": 1}, "needs two stages"),
        ("bf16", "gfx950", {"loop_over_tiles": True, "stream_k": "standard"}, "excludes stream_k"),
        ("bf16", "gfx950", {"workgroup_cluster_size_x": 2}, "a cluster has at most 1"),
        ("bf16", "gfx1201", {"workgroup_remap_xcc": True}, "needs a GPU with chiplets"),
        ("mxfp8", "gfx950", {"preset": "ck_async_128x128x512"}, "do not fit"),
        ("mxfp4", "gfx950", {"preset": "ck_async"}, "ck_async_64x128x256"),
        *(
            ("bf16", "sm_90a", {name: value}, f"{name} is a parameter of AMD's")
            for name, value in {"unroll_k": 2, "prefetch": False, "k_pack": 2, "lds_swizzle_mode": "None"}.items()
        ),
    ],
)
def test_refusals(kind, target, parameters, message):
    with pytest.raises(roller.RollerError, match=message):
        roller.compile(gemm(kind), target, sizes={"M": 64, "N": 64, "K": 512}, **parameters)


def test_every_parameter_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "parameters.md").read_text()
    assert [field.name for field in dataclasses.fields(Parameters) if f"`{field.name}`" not in page] == []

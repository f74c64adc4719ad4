import json
import os

import ml_dtypes
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import roller
from roller import Packed, RollerError, layouts, preSwizzle
from roller.cli.layout import layout
from roller.data import files, safetensors
from roller.data.safetensors import Entry
from roller.ops.types import TYPES, UINT8
from roller.testing.layouts import random_layout

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_bytes(*shape, low=0, high=256):
    return np.random.default_rng(sum(shape)).integers(low, high, shape, np.uint8)


def foreign(path, tensors, **metadata):
    """Written by the safetensors library itself."""
    pytest.importorskip("safetensors.numpy").save_file(tensors, path, metadata or None)
    return path


def expected_weights(blocks, scales):
    values = E2M1[np.stack([blocks & 15, blocks >> 4], axis=-1)].reshape(*scales.shape, 32)
    return (values * 2.0 ** (scales[..., None] - 127.0)).reshape(*scales.shape[:-1], -1)


def test_every_type_and_layout_comes_back(tmp_path):
    tensors = {"naïve [b]/x": roller.data.as_packed(np.float32(3)), "v": roller.data.as_packed(np.arange(5))}
    for seed, dtype in enumerate(TYPES.values()):
        plain = Packed(random_bytes(2 * 5 * 12 * dtype.bits // 8), (2, 5, 12), dtype)
        tensors |= {f"{dtype}": plain, f"{dtype}.T": plain.T, f"{dtype}.odd": preSwizzle(plain, random_layout(seed))}
    tensors["empty"] = preSwizzle(np.zeros((0, 8), np.float16), layouts.hipblaslt())
    roller.save(tmp_path / "x.safetensors", tensors)
    loaded = roller.load(tmp_path / "x.safetensors")
    assert loaded.keys() == tensors.keys()
    for name, packed in tensors.items():
        back = loaded[name]
        assert (back.shape, back.dtype, back.layout) == (packed.shape, packed.dtype, packed.layout)
        assert np.array_equal(back.data, packed.data)
    assert list(roller.load(tmp_path / "x.safetensors", ["v"])) == ["v"]


def test_the_safetensors_library_reads_our_files(tmp_path):
    library = pytest.importorskip("safetensors")
    weights = preSwizzle(random_bytes(32, 64), layouts.aiter_weight(), "fp4")
    bias = np.arange(3, dtype=np.float32)
    roller.save(tmp_path / "x", {"w": weights, "odd": random_bytes(3), "bias": bias}, {"format": "pt"})
    with library.safe_open(tmp_path / "x", "numpy") as file:
        assert np.array_equal(file.get_tensor("w"), weights.data.reshape(32, 64))
        assert np.array_equal(file.get_tensor("bias"), bias)
        assert file.metadata()["format"] == "pt" and json.loads(file.metadata()["roller"])["version"] == 1


@pytest.mark.parametrize(
    ("weight", "scale", "shape"),
    [
        ("mlp.mlp1_weight.blocks", "mlp.mlp1_weight.scales", (2, 6, 3, 16)),
        ("experts.down_proj_blocks", "experts.down_proj_scales", (2, 6, 3, 16)),
        ("q_proj.weight", "q_proj.weight_scale", (6, 48)),
    ],
)
def test_public_mxfp4_checkpoints(tmp_path, weight, scale, shape):
    blocks = random_bytes(*shape)
    scales = random_bytes(*(shape[:-1] if len(shape) == 4 else (6, 3)), low=120, high=130)
    norm = np.ones(4, ml_dtypes.bfloat16)
    loaded = roller.load(foreign(tmp_path / "x", {weight: blocks, scale: scales, "norm.weight": norm}))
    assert (loaded[weight].dtype, loaded[scale].dtype, loaded["norm.weight"].dtype) == ("fp4", "e8m0", "bf16")
    assert np.array_equal(roller.dequantize(loaded[weight], loaded[scale]), expected_weights(blocks, scales))


def test_six_bit_weights_stay_raw_as_the_file_does_not_say_which_type(tmp_path):
    loaded = roller.load(foreign(tmp_path / "x", {"weight": random_bytes(4, 48), "weight_scale": random_bytes(4, 2)}))
    assert loaded["weight"].dtype == "uint8" and loaded["weight"].view("bf6").shape == (4, 64)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    roller.save(tmp_path / "x", {"a": random_bytes(4, 4)})
    whole = (tmp_path / "x").read_bytes()
    for size in range(0, len(whole), 7):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(RollerError, match=r"cut short|only \d bytes"):
            roller.load(tmp_path / "cut")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"U8"', b'"Q8"', "unknown type 'Q8'"),
        (b'"shape":[4,4]', b'"shape":[4,5]', "takes 20 bytes"),
        (b'"shape":[4,4]', b'"shape":[4;4]', "damaged"),
        (b'{\\"version\\": 1, \\"layouts', b'{\\"version\\": 2, \\"layouts', "upgrade Roller"),
        (b"[4, 4]", b"[4, 9]", "does not hold"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, old, new, words):
    roller.save(tmp_path / "x", {"a": random_bytes(4, 4)})
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes().replace(old, new))
    with pytest.raises(RollerError, match=words):
        roller.load(tmp_path / "x")


def test_foreign_and_missing_files_are_named(tmp_path):
    np.savez(tmp_path / "x.npz", a=np.ones(3))
    (tmp_path / "text").write_text("a page that is no checkpoint")
    for name, words in (
        ("x.npz", "zip archive"),
        ("text", "not a safetensors"),
        ("gone", "No such"),
        (".", "directory"),
    ):
        with pytest.raises(RollerError, match=words):
            roller.load(tmp_path / name)
    with pytest.raises(RollerError, match="cannot write"):
        roller.save(tmp_path / "gone" / "x", {})


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    roller.save(tmp_path / "x", {"a": random_bytes(4, 4)})
    before = (tmp_path / "x").read_bytes()

    def interrupted(name):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        files.write(tmp_path / "x", {"a": files.Description((4, 4), TYPES["fp8"], layouts.plain())}, {}, interrupted)
    assert [path.name for path in tmp_path.iterdir()] == ["x"] and (tmp_path / "x").read_bytes() == before


def run(*arguments):
    app = typer.Typer()
    app.command()(layout)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def quark(tmp_path):
    tensors = {
        "[red]q.weight": random_bytes(32, 128),
        "[red]q.weight_scale": random_bytes(32, 8),
        "embed.weight": np.ones((7, 5), np.float16),
    }
    return foreign(tmp_path / "quark", tensors, format="pt"), tensors


def test_the_command_lists_layouts_and_tensors(quark):
    assert [line.split()[0] for line in run().splitlines()[1:]] == list(layouts.NAMED)
    assert ["[red]q.weight", "fp4", "(32,", "256)", "plain", "(row-major)"] in map(
        str.split, run(quark[0]).splitlines()
    )


def test_the_command_converts_weights_and_scales_and_back(quark, tmp_path):
    (path, tensors), out = quark, tmp_path / "out"
    assert "2 of 3 tensors" in run(path, out, "--to", "aiter_weight", "--to", "aiter_e8m0")
    assert "0 of 3 tensors" in run(out, out, "--to", "aiter_weight")
    run(out, out, "--to", "*_scale=preswizzle(swizzle=(32, 8, 4))")
    loaded = roller.load(out)
    wanted = {"[red]q.weight": layouts.aiter_weight(), "[red]q.weight_scale": layouts.preswizzle((32, 8, 4))}
    for name, named in wanted.items():
        assert np.array_equal(loaded[name].data, preSwizzle(tensors[name], named).data)
    run(out, out, "--to", "plain")
    assert all(packed.data.tobytes() == tensors[name].tobytes() for name, packed in roller.load(out).items())
    with files.open_checkpoint(out) as checkpoint:
        assert checkpoint.metadata == {"format": "pt"}


@pytest.mark.parametrize("scale_type", [np.uint8, ml_dtypes.float8_e4m3fn])
def test_the_command_tells_scales_by_their_names_or_refuses(tmp_path, scale_type):
    path, rules = tmp_path / "x", ("--to", "aiter_weight", "--to", "cublas_128x4")
    weight, scales = random_bytes(32, 128), random_bytes(32, 16).view(scale_type)
    roller.save(path, {"q.weight": weight, "q.weight_scale": scales})
    run(path, path, *rules)
    assert [packed.layout for packed in roller.load(path).values()] == [layouts.aiter_weight(), layouts.cublas_128x4()]
    roller.save(path, {"first": weight, "second": scales})
    with pytest.raises(RollerError, match="'cublas_128x4' picks no matrix"):
        run(path, path, *rules)


def test_the_command_points_out_weights_that_were_stored_by_columns(tmp_path):
    weight = preSwizzle(random_bytes(64, 128), "plain")
    roller.save(tmp_path / "x", {"w": weight.T})
    assert "'aiter_weight().T'" in run(tmp_path / "x", tmp_path / "out", "--to", "aiter_weight")
    assert "Note" not in run(tmp_path / "x", tmp_path / "out", "--to", "aiter_weight().T")
    assert np.array_equal(roller.load(tmp_path / "out")["w"].data, preSwizzle(weight, "aiter_weight").data)


def test_the_command_undoes_another_tools_shuffle(tmp_path):
    scales = random_bytes(32, 8)
    path = foreign(tmp_path / "x", {"s": preSwizzle(scales, layouts.gfx950_scales()).data.reshape(32, 8)})
    run(path, path, "--from", "gfx950_scales", "--to", "cublas_128x4")
    assert np.array_equal(roller.load(path)["s"].data, preSwizzle(scales, layouts.cublas_128x4()).data)
    with pytest.raises(RollerError, match="recorded in layout cublas_128x4"):
        run(path, path, "--from", "gfx950_scales", "--to", "plain")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "needs both files and a layout"),
        (("--to", "k_proj*=plain"), "picks no matrix"),
        (("--to", "embed*=aiter_weight"), "tensor 'embed.weight': .* multiple of 16 rows"),
        (("--to", "hipblaslt(fp16)"), "is for fp16 data"),
        (("--from", "aiter_e8m0", "--to", "plain"), "lacks the padding"),
    ],
)
def test_the_command_refuses_before_writing(quark, tmp_path, options, words):
    with pytest.raises(RollerError, match=words):
        run(quark[0], tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_the_command_leaves_other_tensors_as_other_readers_saw_them(tmp_path):
    path, header = tmp_path / "x", lambda: json.JSONDecoder().raw_decode(path.read_bytes()[8:].decode("latin-1"))[0]
    entries = {
        "q.weight": Entry(TYPES["fp8"], (32, 64)),
        "e_blocks": Entry(UINT8, (2, 32, 4, 16)),
        "e_scales": Entry(TYPES["e8m0"], (2, 32, 4)),
        "z": Entry(TYPES["fp8_fnuz"], (4, 4)),
    }
    safetensors.write(path, entries, {}, lambda name: random_bytes(entries[name].nbytes))
    before, loaded = header(), roller.load(path)
    assert "1 of 4" in run(path, path, "--to", "q.weight=aiter_weight")
    assert all(header()[name] == before[name] for name in entries)
    assert all(np.array_equal(packed.codes(), loaded[name].codes()) for name, packed in roller.load(path).items())


def test_blocks_are_fp4_even_if_their_scales_are_in_another_shard(tmp_path):
    blocks = roller.load(foreign(tmp_path / "x", {"e_blocks": random_bytes(2, 32, 4, 16)}))["e_blocks"]
    assert (blocks.shape, blocks.dtype) == ((2, 32, 128), TYPES["fp4"])


@pytest.mark.parametrize("weight", [random_bytes(32, 64), random_bytes(32, 64).view(ml_dtypes.float8_e4m3fn)])
def test_a_layout_of_scales_never_picks_weights(tmp_path, weight):
    roller.save(tmp_path / "x", {"q.weight": weight, "q.weight_scale_inv": np.ones((2, 2), np.float32)})
    with pytest.raises(RollerError, match="picks no matrix"):
        run(tmp_path / "x", tmp_path / "out", "--to", "aiter_e8m0")


@pytest.mark.parametrize("changed", [np.ones((2, 3), np.int32), np.ones((3, 2), np.float32)])
def test_a_description_that_another_tool_has_outdated_is_refused(tmp_path, changed):
    roller.save(tmp_path / "x", {"w": np.ones((2, 3), np.float32)})
    with pytest.importorskip("safetensors").safe_open(tmp_path / "x", "np") as file:
        metadata = file.metadata()
    with pytest.raises(RollerError, match="another tool has changed it"):
        roller.load(foreign(tmp_path / "y", {"w": changed}, **metadata))


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RollerError, match="not a file"):
        roller.save(tmp_path / "pipe", {})


def test_one_command_converts_every_shard(quark, tmp_path):
    head = foreign(tmp_path / "head", {"lm_head.weight": np.ones((32, 128), np.float16)})
    rules = ("--shard", "--to", "aiter_weight", "--to", "*scale=aiter_e8m0")
    assert "2 of 3 tensors converted" in run(quark[0], tmp_path / "first", *rules)
    assert "0 of 1 tensors converted" in run(head, tmp_path / "second", *rules)

import copy
import pickle
import random

import numpy as np
import pytest

import roller
from roller import Packed, RollerError, layouts, preSwizzle
from roller.data import as_packed, in_layout, storing
from roller.ops.types import BF16, E8M0, FP4, FP6, FP8, UINT8
from roller.testing.layouts import random_layout
from tests.data_tests.models import bit_stream, random_codes, stored_bytes


def probe_scales(rows, blocks):
    return (127 + (np.arange(rows)[:, None] + 3 * np.arange(blocks)) % 7).astype(np.uint8)


def test_nothing_is_shuffled_twice(tmp_path):
    scales, layout = probe_scales(64, 8), layouts.gfx950_scales()
    once = preSwizzle(scales, layout)
    roller.save(tmp_path / "x", {"s": once})
    copies = copy.copy(once), copy.deepcopy(once), once.copy(), pickle.loads(pickle.dumps(once)), once.T.T, once[...]
    for kept in (*copies, roller.load(tmp_path / "x")["s"], preSwizzle(once, layout)):
        assert kept.layout == layout and np.array_equal(kept.data, once.data)
        assert np.array_equal(preSwizzle(kept, layout).data, once.data)
        assert np.array_equal(preSwizzle(kept, layouts.plain()).data, scales.ravel())
    assert not np.array_equal(once.data, scales.ravel()) and not np.shares_memory(once.copy().data, once.data)


def test_a_conversion_between_matching_layouts_takes_the_new_padding():
    scales = probe_scales(8, 5)
    converted = preSwizzle(preSwizzle(scales, layouts.gfx1250_scales()), layouts.te_gfx1250_scales())
    assert np.array_equal(converted.data, preSwizzle(scales, layouts.te_gfx1250_scales()).data)


def test_plain_and_swizzled_data_of_one_size_are_told_apart():
    plain, swizzled = as_packed(probe_scales(128, 8), E8M0), preSwizzle(probe_scales(128, 8), layouts.cublas_128x4())
    assert plain.nbytes == swizzled.nbytes and in_layout(swizzled, layouts.cublas_128x4(), "scaleA") is swizzled
    for given, declared in ((plain, swizzled.layout), (swizzled, plain.layout)):
        with pytest.raises(RollerError) as refusal:
            in_layout(given, declared, "scaleA")
        assert all(words in str(refusal.value) for words in ("scaleA", "plain", "cublas_128x4"))


def test_n_by_k_weights_are_passed_by_their_transpose():
    raw = random_codes(0, (32, 64), UINT8)
    weights, declared = preSwizzle(raw, layouts.aiter_weight()), layouts.declared("N", [((32, 16), False)]).resolve(FP4)
    b = in_layout(as_packed(weights.T, FP4, "N"), declared, "B")
    assert b.shape == (128, 32) and np.shares_memory(b.data, weights.data)
    for same in (raw.T, np.asarray(b), np.ascontiguousarray(b), as_packed(raw, FP4).T):
        assert np.array_equal(preSwizzle(same, declared).data, weights.data)
    with pytest.raises(RollerError, match=r"pass its \.T"):
        in_layout(weights.view(FP4), declared, "B")


@pytest.mark.parametrize("rows", [1, 2, 8, 31, 32, 33])
def test_fewer_rows_than_a_tile_stay_inside_their_buffers(rows, host_path, monkeypatch):
    guarded = np.full(512 + 2048, 0xAA, np.uint8)
    size = -(-rows // 32) * 256
    monkeypatch.setattr(storing, "_blank_codes", lambda *_: guarded[1024 : 1024 + size])
    source = np.full((rows + 64, 8), 0xBB, np.uint8)
    source[32:-32] = probe_scales(rows, 8)
    packed = preSwizzle(source[32:-32], layouts.ck_gfx950_scales())
    assert np.array_equal(np.asarray(packed), probe_scales(rows, 8))
    assert (guarded != 0xAA).sum() == (packed.data != 0xAA).sum() == rows * 8 and 0xBB not in guarded


@pytest.mark.parametrize("seed", range(30))
def test_any_slice_keeps_values_layout_and_fill(seed, host_path):
    rng, dtype = random.Random(seed), (FP4, FP6, BF16)[seed % 3]
    layout = random_layout(seed, dtype.group)
    codes = random_codes(seed, (3, 40, 48), dtype)
    packed = preSwizzle(codes.view(dtype.numpy), layout)

    def span():
        return slice(*(rng.choice((None, 0, 8, 16, -5, 33)) for _ in range(2)), rng.choice((None, None, 2, -1)))

    for key in [(batch, span(), span()) for batch in (1, slice(None, None, 2), [2, 0])] + [(..., span()), -1]:
        part = packed[key]
        assert part.layout == layout and np.array_equal(part.data, stored_bytes(codes[key], dtype, layout))


@pytest.mark.parametrize("name", ["aiter_weight", "ck_weight_permute_n(fp4, 128, 4)", "plain"])
def test_shards_on_tile_boundaries_are_never_unpacked(name, monkeypatch):
    raw = random_codes(1, (256, 128), UINT8)
    packed = preSwizzle(raw, name, FP4)
    monkeypatch.setattr(storing, "unpack", None)
    by_rows, by_k = packed[128:], packed.T[64:192]
    assert np.shares_memory(by_rows.data, packed.data)
    assert np.array_equal(by_rows.data, preSwizzle(raw[128:], name).data)
    assert np.array_equal(by_k.data, preSwizzle(raw[:, 32:96], name).data)


def test_a_slice_that_upstream_would_refuse_is_padded():
    x = random_codes(2, (32, 64), FP8).view(FP8.numpy)
    part = preSwizzle(x, layouts.aiter_weight())[3:10, 5:]
    assert part.nbytes == 16 * 64 and np.asarray(part).tobytes() == x[3:10, 5:].tobytes()


def test_other_indices_give_values():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    packed = preSwizzle(x, random_layout(0))
    assert packed[1, 2] == 6 and np.array_equal(packed[[2, 0]], x[[2, 0]]) and np.array_equal(list(packed), x)
    assert np.array_equal(packed[x > 5], x[x > 5]) and len(packed) == 3
    with pytest.raises(IndexError):
        packed[3]


@pytest.mark.parametrize("seed", range(3))
def test_integer_indices_decode_only_their_line(seed, monkeypatch):
    rng, x = random.Random(seed), random_codes(seed, (3, 20, 24), FP4).view(FP4.numpy)
    packed, codes, decoded = preSwizzle(x, random_layout(seed, FP4.group)), Packed.codes, []
    monkeypatch.setattr(Packed, "codes", lambda part: decoded.append(part.size) or codes(part))
    for _ in range(10):
        line = [rng.randrange(-20, 20), rng.choice([-1, 0, 7, slice(None), slice(15, 2, -3)])]
        key = (rng.choice([1, slice(1, None)]), *rng.sample(line, 2))
        got = packed[key]
        assert type(got) is type(x[key]) and got.shape == x[key].shape and got.tobytes() == x[key].tobytes()
    assert max(decoded) <= 2 * 24


@pytest.mark.parametrize("dtype", [FP4, FP6])
def test_a_large_array_is_packed_band_by_band(dtype, host_path, monkeypatch):
    monkeypatch.setattr(storing, "_BAND_BYTES", 5000)
    codes = random_codes(3, (2, 150, 200), dtype)
    layout = roller.Layout((3, 16), (32,), (0, 3, 2, 1, 4), fill=1)
    assert np.array_equal(preSwizzle(codes.view(dtype.numpy), layout).data, stored_bytes(codes, dtype, layout))


def test_a_large_array_is_shared_among_threads():
    x = np.resize(random_codes(4, 100003, UINT8), (4100, 4104))
    packed = preSwizzle(x, layouts.te_gfx1250_scales(columnwise=True))
    assert np.array_equal(packed.data.view(np.uint32), x.T.copy().view(np.uint32).T.ravel())


def test_as_packed_reads_bytes_as_bits_and_copies_only_if_it_must():
    codes = random_codes(5, (3, 8), FP6)
    raw = bit_stream(codes, 6).reshape(3, 6)
    assert np.shares_memory(as_packed(raw, FP6).data, raw) and np.array_equal(as_packed(raw, FP6).codes(), codes)
    assert np.array_equal(as_packed(raw.T, FP6, "N").codes(), codes.T)
    x = np.arange(6, dtype=">f2").reshape(2, 3)
    assert as_packed(x, "fp16", "N").data.view(np.float16).tolist() == [0, 3, 1, 4, 2, 5]
    assert in_layout(as_packed(x), layouts.plain("N"), "A").data.view(np.float16).tolist() == [0, 3, 1, 4, 2, 5]


def test_sparse_and_lazily_negated_torch_tensors():
    torch = pytest.importorskip("torch")
    assert (as_packed(torch.complex(torch.eye(2), torch.ones(2, 2)).conj().imag).values() == -1).all()
    with pytest.raises(RollerError, match="to_dense"):
        as_packed(torch.eye(2).to_sparse())


def test_torch_tensors_on_the_host():
    torch = pytest.importorskip("torch")
    x = torch.arange(32.0, requires_grad=True).reshape(4, 8).bfloat16().T
    assert np.array_equal(preSwizzle(x, layouts.hipblaslt("bf16")).values(), np.arange(32).reshape(4, 8).T)
    raw = random_codes(6, (16, 32), UINT8)
    packed = preSwizzle(torch.from_numpy(raw).view(torch.float4_e2m1fn_x2), layouts.aiter_weight())
    assert (packed.shape, packed.dtype) == ((16, 64), FP4)
    assert np.array_equal(packed.data, preSwizzle(raw, layouts.aiter_weight()).data)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Packed(bytes(40), (8, 5), "e8m0", layouts.gfx950_scales()), "takes 256 bytes, .* but 40"),
        (lambda: Packed(bytes(4), (-2, -2), "fp8"), "negative"),
        (lambda: Packed(Packed(bytes(4), (2, 2), "fp8"), (2, 2), "fp8"), "not another Packed"),
        (lambda: preSwizzle(np.zeros(8, np.uint8), layouts.plain()), "last two axes"),
        (lambda: as_packed(np.zeros((2, 2), np.float32), "fp4", what="B"), "B must be fp4.* roller.quantize"),
        (lambda: as_packed(np.zeros((2, 2), np.uint8), "fp16"), "raw bits as uint16"),
        (lambda: as_packed(np.zeros((2, 2), np.int64), "int32"), "but is int64: convert it$"),
        (lambda: as_packed(Packed(bytes(4), (2, 2), "e5m3"), "e8m0"), "but is e5m3"),
        (lambda: as_packed(np.zeros((2, 4), np.uint8), "fp6"), "whole fp6 values"),
        (lambda: preSwizzle(np.zeros((16, 96), np.uint8), layouts.aiter_weight()).view("fp6"), "cut through fp6"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(RollerError, match=words):
        call()

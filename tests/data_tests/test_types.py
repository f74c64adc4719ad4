import pickle

import ml_dtypes
import numpy as np
import pytest

from roller import RollerError
from roller.ops.types import BF8, BF16, E5M3, E8M0, FP4, FP8, FP8_FNUZ, FP16, FP32, INT32, TYPES, data_type

NARROW = [dtype for dtype in TYPES.values() if dtype.is_float and dtype.bits <= 16]


def all_codes(dtype):
    return np.arange(1 << dtype.bits).astype(dtype.code_dtype)


@pytest.mark.parametrize("dtype", [dtype for dtype in NARROW if dtype is not E5M3], ids=str)
def test_codes_mean_what_ml_dtypes_says(dtype):
    with np.errstate(invalid="ignore"):
        expected = all_codes(dtype).view(dtype.numpy).astype(np.float64)
    np.testing.assert_array_equal(dtype.decode(all_codes(dtype)), expected)
    assert expected[np.isfinite(expected)].max() == dtype.largest


def test_e5m3():
    assert E5M3.decode([0, 1, 8, 120, 254]).tolist() == [0, 2.0**-17, 2.0**-14, 1, 1.75 * 2**16]
    assert np.isnan(E5M3.decode(255))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_rounding_is_once_to_nearest_even(dtype):
    codes = np.arange(int(dtype.encode(dtype.largest)) + 1)
    values = dtype.decode(codes)
    ties = (values[:-1] + values[1:]) / 2
    assert np.array_equal(dtype.encode(values), codes)
    assert np.array_equal(dtype.encode(ties), codes[:-1] + codes[:-1] % 2)
    assert np.array_equal(dtype.encode(np.nextafter(ties, 0)), codes[:-1])
    assert np.array_equal(dtype.encode(np.nextafter(ties, np.inf)), codes[1:])
    assert np.array_equal(dtype.round(-values), -values if dtype.signed else values)


def test_overflow_nan_and_zero():
    assert [dtype.round([1e300, -np.inf]).tolist() for dtype in (FP4, BF8)] == [[6, -6], [57344, -57344]]
    assert all(dtype.round([1e300, -1e300]).tolist() == [np.inf, -np.inf] for dtype in (FP16, BF16, FP32))
    assert all(np.isnan(dtype.round(np.nan)) for dtype in NARROW if dtype.nan != "none")
    assert [int(dtype.encode(-1e-300)) for dtype in (FP8, FP8_FNUZ, E8M0)] == [0x80, 0, 0]
    assert BF8.encode(np.nan) == 0x7F  # as torch and Hopper give it
    assert INT32.round([2.5, -1e30, np.nan]).tolist() == [2, -(2**31), 0]


def test_names():
    spellings = ["bf16", "BFloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), "torch.bfloat16", BF16]
    assert all(data_type(spelling) is BF16 for spelling in spellings)
    assert [data_type(name) for name in ("Float", "Half", "FP4x8", "float8_e4m3fn")] == [FP32, FP16, FP4, FP8]
    assert pickle.loads(pickle.dumps(FP4)) is FP4
    for name, words in (("fp44", "did you mean 'fp4'"), (np.float64, "convert to float32")):
        with pytest.raises(RollerError, match=words):
            data_type(name)

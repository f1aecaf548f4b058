import math
import runpy
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats as known
from hypothesis import given
from hypothesis import strategies as st

from trainworthy.formats import E2M1, E4M3, E5M2, E5M6

ORACLES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/oracles.py"))
GFLOAT = {
    E5M6: ORACLES["GFLOAT_E5M6"],
    E5M2: known.format_info_ocp_e5m2,
    E4M3: known.format_info_ocp_e4m3,
    E2M1: known.format_info_ocp_e2m1,
}
ML_DTYPES = {
    E5M2: ml_dtypes.float8_e5m2,
    E4M3: ml_dtypes.float8_e4m3fn,
    E2M1: ml_dtypes.float4_e2m1fn,
}
every_format = pytest.mark.parametrize("form", GFLOAT, ids=str)
both_libraries = pytest.mark.parametrize("wrap", [np.asarray, torch.as_tensor], ids=["np", "torch"])


def hard_inputs(form, dtype):
    """Every value, every tie, the neighbours of both, and what lies beyond the range."""
    values = gfloat.decode_ndarray(GFLOAT[form], np.arange(2 ** (form.bits - 1)))
    values = values[np.isfinite(values)]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [form.max * 1.5, 1e38, 1e-42]])
    points = points.astype(dtype)
    near = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf), [np.inf]])
    return np.concatenate([near, -near]).astype(dtype)


@pytest.mark.parametrize(
    ("form", "limits"),
    [
        (E5M6, (65024, 2**-14, 2**-20)),
        (E5M2, (57344, 2**-14, 2**-16)),
        (E4M3, (448, 2**-6, 2**-9)),
        (E2M1, (6, 1, 0.5)),
    ],
)
def test_limits(form, limits):
    assert (form.max, form.min_normal, form.min_subnormal) == limits


@every_format
@both_libraries
def test_every_code_decodes_as_in_gfloat(form, wrap):
    codes = np.arange(2**form.bits)
    got, want = np.asarray(form.decode(wrap(codes))), gfloat.decode_ndarray(GFLOAT[form], codes)
    np.testing.assert_array_equal(got, want.astype(np.float32), strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), [False, True])


@every_format
@both_libraries
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_agrees_with_gfloat(form, wrap, dtype):
    x = hard_inputs(form, dtype)
    rounded = gfloat.round_ndarray(GFLOAT[form], x.astype(np.float64).clip(-1e30, 1e30), sat=True)
    got = np.asarray(form.decode(form.encode(wrap(x))))
    np.testing.assert_array_equal(got, rounded)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(x))


@pytest.mark.parametrize("form", ML_DTYPES, ids=str)
def test_codes_agree_with_ml_dtypes(form):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for x in (hard_inputs(form, np.float32), every_half[~np.isnan(every_half)]):
        want = x.astype(np.float32).clip(-form.max, form.max).astype(ML_DTYPES[form])
        np.testing.assert_array_equal(form.encode(x), want.view(np.uint8), strict=True)
    codes = np.arange(2**form.bits, dtype=np.uint8)
    np.testing.assert_array_equal(form.decode(codes), codes.view(ML_DTYPES[form]).astype("f4"))


@both_libraries
def test_nan(wrap):
    x = wrap([1.0, math.nan])
    for form in (E5M6, E5M2, E4M3):
        assert [math.isnan(value) for value in form.decode(form.encode(x))] == [False, True]
    with pytest.raises(ValueError, match="no code for NaN"):
        E2M1.encode(x)


@both_libraries
def test_the_packed_layouts(wrap):
    codes = E5M6.encode(wrap([1, -2, 0.5, 65024, 2**-20, 0, 3, -0.1]))
    assert codes.tolist() == [0x3C0, 0xC00, 0x380, 0x7BF, 0x001, 0x000, 0x420, 0xAE6]
    assert bytes(E5M6.pack(codes).tolist()).hex() == "38000c3c1000bf07e60a4200"
    assert E2M1.pack(wrap([1, 2, 15])).tolist() == [0x21, 0x0F]


@every_format
@both_libraries
@given(st.lists(st.integers(0, 4095), max_size=20))
def test_packing_round_trips(form, wrap, numbers):
    codes = [number % 2**form.bits for number in numbers]
    data = form.pack(wrap(codes))
    assert str(data.dtype).endswith("uint8")
    assert form.unpack(data, len(codes)).tolist() == codes


def codes_by_big_integers(data, bits):
    if bits == 4:
        return [half for byte in data for half in (byte % 16, byte // 16)]
    if bits == 8:
        return list(data)
    words = (data[start : start + 4] for start in range(0, len(data) // 12 * 12, 4))
    stream = "".join(f"{int.from_bytes(word, 'little'):032b}" for word in words)
    return [int(stream[start : start + 12], 2) for start in range(0, len(stream), 12)]


@every_format
@given(st.binary(max_size=40), st.integers(-1, 30))
def test_any_bytes_unpack_as_the_layout_says_or_are_refused(form, data, count):
    expected = codes_by_big_integers(data, form.bits)
    if 0 <= count <= len(expected):
        assert form.unpack(data, count).tolist() == expected[:count]
    else:
        with pytest.raises(ValueError, match=r"negative|but the data has"):
            form.unpack(data, count)


@pytest.mark.parametrize(
    "x",
    [
        torch.arange(6.0).reshape(2, 3).t().bfloat16().requires_grad_(),
        torch.tensor(3.0),
        torch.zeros(0, 4),
        np.arange(12, dtype=">f4").reshape(3, 4)[::-1, ::2],
        np.asarray(3),
        np.ones((3, 40_000), ml_dtypes.bfloat16),
    ],
    ids=lambda x: f"{x.dtype}{tuple(x.shape)}",
)
def test_shapes_and_layouts_are_kept(x):
    restored = E5M6.decode(E5M6.encode(x))
    assert (type(restored), restored.shape) == (type(x), x.shape)
    assert restored.tolist() == x.tolist()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: E2M1.decode([16]), "between 0 and 15"),
        (lambda: E4M3.pack([-1]), "between 0 and 255"),
        (lambda: E4M3.decode([1.5]), "integers"),
        (lambda: E5M6.unpack(np.zeros(12, np.uint8), 9), "9 codes take 24 bytes"),
        (lambda: E5M6.encode([1j]), "real numbers"),
    ],
)
def test_wrong_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.gpu
@every_format
def test_a_gpu_gives_the_same_bytes(form):
    x = torch.as_tensor(hard_inputs(form, np.float32))
    data = form.pack(form.encode(x.cuda()))
    assert data.is_cuda
    assert torch.equal(data.cpu(), form.pack(form.encode(x)))

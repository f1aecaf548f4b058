"""Quantization kernels: `exact=True`, and rounding that leans one way."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from testing.calls import cause, check, report

from trainworthy.formats import E2M1, E4M3, E5M6
from trainworthy.testing import Floats, Indices
from trainworthy.testing.precision import DTYPES

FP8 = torch.float8_e4m3fn
ROWS = Floats("rows cols")
FINITE = Floats("33 64", finite=True)
TORCH = {"dtypes": [torch.float32]}


def test_the_reference_gets_the_kernels_own_dtype_layout_and_values():
    seen = {"kernel": [], "reference": []}

    def noting(role):
        return lambda x: seen[role].append((x.dtype, x.strides, x.tobytes())) or x.sum(-1)

    check(noting("kernel"), noting("reference"), Floats("5 37"), dtypes=[np.half], exact=True)
    assert set(seen["kernel"]) == set(seen["reference"])
    assert len({strides for _, strides, _ in seen["kernel"]}) > 3


def test_a_layout_that_the_reference_refuses_is_still_tested():
    def flat(x):
        return x.view(-1) * 2

    def ignores_strides(x):
        return x.as_strided([x.numel()], [1]) * 2

    check(lambda x: x.reshape(-1) * 2, flat, FINITE, exact=True, **TORCH)
    assert "stride" in cause(ignores_strides, flat, FINITE, exact=True, **TORCH)


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        pytest.param(lambda x: x * np.float32(1 / 3), lambda x: x / 3, "last bits", id="one-ulp"),
        pytest.param(lambda x: x + 0, np.copy, "sign of zero", id="negative-zero"),
        pytest.param(lambda x: x.astype(float), np.copy, "is float64, and the ref", id="dtype"),
        pytest.param(lambda x: np.where(x == x, x, 0), np.copy, "swallows", id="nan-lost"),
        pytest.param(lambda x: x * (abs(x) >= 2.0**-126), np.copy, "flushed", id="subnormals"),
        pytest.param(lambda x: np.where(abs(x) > 1e30, x / 2, x), np.copy, "magnitude", id="huge"),
    ],
)
def test_any_other_bit_fails(kernel, reference, words):
    assert words in report(kernel, reference, ROWS, exact=True)


def test_any_nan_equals_any_nan():
    check(lambda x: np.where(np.isnan(x), -x, x), np.copy, ROWS, exact=True)


def test_the_low_bits_of_64_bit_integers_count():
    def mix(ids):
        return ids * 0x5851F42D4C957F2D | 1 << 62

    ids = Indices("40", below=1000)
    check(mix, mix, ids, exact=True)
    assert "differs in 40 of 40" in report(lambda ids: mix(ids) ^ 1, mix, ids, exact=True)


def test_packed_fp4_is_compared_as_bytes():
    def cast(x, order=(0, 1)):
        codes = E2M1.encode(x).unflatten(1, (-1, 2))[..., list(order)]
        return E2M1.pack(codes).view(torch.float4_e2m1fn_x2)

    check(cast, cast, FINITE, exact=True, **TORCH)
    assert "nibbles swapped" in cause(lambda x: cast(x, (1, 0)), cast, FINITE, exact=True, **TORCH)


def test_gradients_are_compared_to_the_bit_too():
    def third(x):
        return x / 3

    def other_backward(x):
        return third(x).detach() + (x - x.detach()) * (1 / 3)

    keywords = {"exact": True, "grad": True, **TORCH}
    check(third, third, FINITE, **keywords)
    assert "the gradient of argument 0 differs" in report(other_backward, third, FINITE, **keywords)


@pytest.mark.parametrize("target", [E4M3, E5M6, E2M1])
def test_ties_reach_a_cast_through_its_dynamic_scale(target):
    def cast(x, nudge=1.0):
        scaled = x / (np.maximum(abs(x).max(-1, keepdims=True), 1e-4) / target.max)
        return target.encode(scaled.astype(float) * nudge)

    check(cast, cast, FINITE, exact=True)
    hint = cause(lambda x: cast(x, 1 + 1e-12), cast, FINITE, exact=True)
    assert f"halfway between two {repr(target).lower()} values" in hint


def test_a_cast_that_overflows_just_past_the_maximum_fails():
    def cast(x):
        return E5M6.decode(E5M6.encode(x))

    def carries_into_infinity(x):
        return np.where((abs(x) >= 65280) & (abs(x) < 65500), np.float32(np.inf), cast(x))

    message = report(carries_into_infinity, cast, FINITE, exact=True, case="0:near-max")
    assert "inf, the reference has" in message


def to_fp8(x):
    return x.float().clamp(-448, 448).to(FP8)


def cut(x, bits):
    return (x.float().contiguous().view(torch.int32) >> bits << bits).view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_exact_a_leaning_cast_fails_against_a_rounded_reference(dtype):
    arguments, keywords = (to_fp8, FINITE), {"dtypes": [dtype]}
    check(lambda x: to_fp8(x.bfloat16()), *arguments, **keywords)
    assert "truncates" in cause(lambda x: to_fp8(cut(x, 20)), *arguments, **keywords)
    for factor, words in (0.9, "off toward zero"), (1.03, "off away from zero"):
        message = report(lambda x, f=factor: to_fp8(x * f), *arguments, **keywords)
        assert words in message
        assert "likely cause" not in message


def test_a_truncating_store_fails_against_a_reference_in_bfloat16():
    arguments = (lambda x: x.tanh().bfloat16(), Floats("128 128", finite=True))
    check(lambda x: x.float().tanh().bfloat16(), *arguments, **TORCH)
    assert "truncates" in cause(lambda x: cut(x.tanh(), 16).bfloat16(), *arguments, **TORCH)


@pytest.mark.parametrize(
    ("constant", "output"),
    [(1.0115, ml_dtypes.bfloat16), (1.0105, ml_dtypes.bfloat16), (1.0115, ml_dtypes.float8_e4m3fn)],
)
def test_a_constant_that_was_rounded_down_is_no_truncation(constant, output):
    def scale(x, constant=constant):
        return (x.astype(float) * constant).clip(-448, 448).astype(output)

    rounded = float(ml_dtypes.bfloat16(constant))
    check(lambda x: scale(x, rounded), scale, Floats("128 128"), dtypes=[ml_dtypes.bfloat16])


def test_a_scale_just_below_one_is_no_truncation():
    """torch's layer norm keeps its scale in 16 bits, which shrinks a whole row's gradient."""

    def shrunk(x):
        return (x.astype(float) * 1.37 * 0.9965).astype(x.dtype)

    check(shrunk, lambda x: x * 1.37, Floats("128 128", -4, 4), dtypes=[ml_dtypes.bfloat16])


def test_the_example_passes_each_kernel_and_explains_each_planted_bug(capsys):
    example = Path(__file__).parents[2] / "examples/kernels/quantize_and_route.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    causes = {
        "fp8 cast": "truncates",
        "E5M6 cast": "rounded twice",
        "top-k gate": "ties are broken",
    }
    for name, words in causes.items():
        assert f"the correct {name} passes" in printed
        assert words in printed.partition(f"the buggy {name} fails")[2].partition("replay:")[0]
    assert "GB/s" in printed


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_kits_own_rounding_is_that_of_the_dtype(name):
    rng, dtype = np.random.default_rng(0), DTYPES[name]
    values = (rng.integers(-4096, 4096, 50_000) * np.exp2(rng.integers(-40, 5, 50_000))).clip(
        -448, 448
    )
    expected = values.astype(np.float32).astype(name).astype(float)
    assert dtype.round(values).tobytes() == expected.tobytes()

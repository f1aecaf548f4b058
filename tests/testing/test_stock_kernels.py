"""One seed of a part of the sweep in benchmarks/stock_kernels.py."""

import runpy
from pathlib import Path

import pytest
import torch.nn.functional as F

from trainworthy.testing import Floats, KernelMismatch, assert_kernel

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/stock_kernels.py"))


def rejections(framework, name, dtype, grad):
    module, operations = SWEEP["FRAMEWORKS"][framework]()
    return SWEEP["rejections"](operations[name], getattr(module, dtype), range(1), grad)


@pytest.mark.parametrize(
    ("framework", "name", "dtype", "grad"),
    [
        ("torch", "matmul", "bfloat16", True),
        ("torch", "softmax", "float16", True),
        ("torch", "layer norm", "float32", True),
        ("torch", "plain layer norm", "float16", True),
        ("torch", "RMS norm", "bfloat16", True),
        ("torch", "cross entropy", "float16", True),
        pytest.param("torch", "attention", "bfloat16", True, marks=pytest.mark.slow),
        ("torch", "cumsum", "float32", False),
        ("torch", "embedding", "float32", True),
        ("jax", "matmul", "bfloat16", False),
    ],
)
def test_a_stock_operation_passes(framework, name, dtype, grad):
    assert rejections(framework, name, dtype, grad) == []


@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        pytest.param("embedding", "bfloat16", "the gradient of argument 1", marks=pytest.mark.slow),
        ("layer norm", "bfloat16", "the gradient of argument"),
        ("mean cross entropy", "float16", "the output"),
    ],
)
def test_the_operations_documented_as_inexact_are_so(name, dtype, words):
    (message,) = rejections("torch", name, dtype, grad=True)
    assert words in message.splitlines()[0]


def test_one_unlucky_gradient_among_many_is_no_alarm():
    attend, specs = F.scaled_dot_product_attention, [Floats(f"b h {n} d") for n in "qkk"]
    keywords = {"dtypes": ["bf16"], "grad": [0], "seed": 0, "case": "b=1 h=2 q=256 k=2 d=5"}
    assert_kernel(attend, attend, *specs, **keywords)


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_norm_of_few_values_is_no_alarm_and_a_wrong_one_still_is(dtype):
    def check(kernel, dims, case):
        assert_kernel(kernel, norm, Floats(dims), dtypes=[dtype], grad=True, seed=0, case=case)

    for cols in (1, 2):
        check(norm, "rows cols", f"rows=200 cols={cols}")
    with pytest.raises(KernelMismatch, match="the output"):
        check(lambda x: norm(x) + 0.02, "rows cols", "rows=200 cols=1")
    for dims, case in ("rows cols", "rows=200 cols=3"), ("rows 2", "rows=200"):
        with pytest.raises(KernelMismatch, match="gradient"):
            check(lambda x: norm(x) + (x - x.detach()) / 4, dims, case)

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from trainworthy.models.norm import rms_norm


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_weight", [True, False])
@pytest.mark.parametrize("size", [0.0, 1.0, 1000.0])  # the squares of the last overflow fp16
def test_values_and_gradients_are_those_of_float64(dtype, has_weight, size):
    torch.manual_seed(0)
    x, upstream = (size * torch.randn(5, 2, 3, 48)).transpose(0, 1), torch.randn(2, 5, 3, 48)
    inputs = [x, torch.randn(48)] if has_weight else [x]

    def run(norm, working_dtype):
        given = [each.to(dtype).to(working_dtype).requires_grad_() for each in inputs]
        output = norm(*given)
        return output, *torch.autograd.grad(output, given, upstream.to(dtype).to(working_dtype))

    exact = run(lambda x, weight=None: functional.rms_norm(x, [48], weight, 1e-6), torch.float64)
    assert_close(run(rms_norm, dtype), [each.to(dtype) for each in exact])

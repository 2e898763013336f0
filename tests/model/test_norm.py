import pytest
import torch

from rlft.model.loading import find_device
from rlft.model.triton_norm import rms_norm

DEVICE = find_device()
ON_GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "dtype", "offset", "trained"),
    [
        ((1, 1, 16), torch.float32, 0.0, True),
        ((1, 41, 3, 48), torch.float32, 1.0, True),
        ((1, 37, 1536), torch.float32, 0.0, True),  # more tiles than the interpreter has programs
        ((2, 3, 2100), torch.float32, 0.0, False),
        pytest.param((1, 5003, 1536), torch.bfloat16, 0.0, True, marks=ON_GPU),
        pytest.param((1, 999, 32, 128), torch.bfloat16, 1.0, True, marks=ON_GPU),
        pytest.param((1, 999, 4096), torch.float16, 0.0, False, marks=ON_GPU),
        pytest.param((1, 999, 8192), torch.bfloat16, 0.0, True, marks=ON_GPU),
    ],
)
def test_the_norm_and_its_gradients_match_float64(shape, dtype, offset, trained):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(size, generator=generator).to(DEVICE, dtype) for size in (shape, shape[-1:], shape)
    )

    def results(norm, dtype):
        leaves = hidden.detach().to(dtype).requires_grad_(), weight.detach().to(dtype).requires_grad_(trained)
        output = norm(*leaves, 0.01, offset)
        return output, *torch.autograd.grad(output, leaves[: 1 + trained], upstream.to(dtype))

    def plain(hidden, weight, epsilon, offset):
        return torch.nn.functional.rms_norm(hidden, weight.shape, weight + offset, epsilon)

    for got, wanted in zip(results(rms_norm, dtype), results(plain, torch.float64), strict=True):
        assert (got - wanted).norm() < max(torch.finfo(dtype).eps, 2e-6) * wanted.norm()

"""The element-wise kernels against float64."""

import pytest
import torch
from transformers.activations import ACT2FN

from rlft.model.kernels import gate, sums
from rlft.model.kernels.norm import add_and_norm
from rlft.model.loading import find_device

DEVICE = find_device()
ON_GPU = pytest.mark.gpu
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=ON_GPU), pytest.param(torch.float16, marks=ON_GPU)]


def draw(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def assert_rounded(actual, exact, dtype):
    for got, wanted in zip(actual, exact, strict=True):
        assert (got - wanted).norm() < max(torch.finfo(dtype).eps, 2e-6) * wanted.norm()


@pytest.mark.parametrize(
    ("shape", "dtype", "offset"),
    [
        ((1, 1, 16), torch.float32, 0.0),
        ((1, 41, 3, 48), torch.float32, 1.0),
        ((1, 37, 1536), torch.float32, 0.0),  # more tiles than the interpreter has programs
        pytest.param((1, 5003, 1536), torch.bfloat16, 0.0, marks=ON_GPU),
        pytest.param((1, 999, 32, 128), torch.bfloat16, 1.0, marks=ON_GPU),
        pytest.param((1, 999, 4096), torch.float16, 0.0, marks=ON_GPU),
        pytest.param((1, 999, 8192), torch.bfloat16, 0.0, marks=ON_GPU),
    ],
)
def test_add_and_norm(shape, dtype, offset):
    *inputs, summed_grad, out_grad = draw(dtype, shape, shape, shape[-1:], shape, shape)

    def results(function, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        outputs = function(*leaves, 0.01, offset, lambda _: None)
        return *outputs, *torch.autograd.grad(outputs, leaves, (summed_grad.to(dtype), out_grad.to(dtype)))

    def plain(hidden, update, weight, epsilon, offset, _):
        return hidden + update, torch.nn.functional.rms_norm(hidden + update, weight.shape, weight + offset, epsilon)

    assert_rounded(results(add_and_norm, dtype), results(plain, torch.float64), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", gate.POLYNOMIALS)
def test_gate(activation, dtype):
    gates, ups, upstream = (3 * each for each in draw(dtype, *[(7, 300)] * 3))
    leaves = gates.double().requires_grad_(), ups.double().requires_grad_()
    output = ACT2FN[activation](leaves[0]) * leaves[1]
    exact = output, *torch.autograd.grad(output, leaves, upstream.double()), output
    assert_rounded(
        [gate.forward(gates, ups, activation), *gate.backward(gates, ups, upstream, activation)], exact, dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums(dtype):
    (rows,), (whole, by_column) = draw(dtype, (131, 150)), draw(torch.float32, (131, 150), (150,))
    exact = whole.double() + rows, by_column.double() + rows.double().sum(0)
    sums.add(whole, rows)
    sums.add_rows(by_column, rows)
    assert_rounded([whole, by_column], exact, torch.float32)

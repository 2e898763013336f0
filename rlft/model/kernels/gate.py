"""An MLP's activation(gate) * up. SiLU and the tanh form of GELU are both x * sigmoid(a polynomial of x)."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
_GELU_SLOPE = math.sqrt(8 / math.pi)
POLYNOMIALS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}  # of x and of x^3


def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = torch.empty_like(gate)
    _gate[(-(-out.numel() // BLOCK),)](gate, up, out, out.numel(), *POLYNOMIALS[activation], BLOCK, False)
    return out


def backward(gate: Tensor, up: Tensor, gradient: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """In place, the inputs become their gradients, and `gradient` becomes the output that nobody had to keep."""
    _gate[(-(-up.numel() // BLOCK),)](gate, up, gradient, up.numel(), *POLYNOMIALS[activation], BLOCK, True)
    torch.autograd.graph.increment_version([gate, up])  # so that a second backward pass fails, and is not wrong
    return gate, up, gradient


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """For a result that only a linear layer reads, because the backward pass overwrites its gradient."""
    return _Gated.apply(gate.contiguous(), up.contiguous(), activation)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (each.detach() for each in ctx.saved_tensors)
        return *backward(gate, up, gradient.contiguous(), ctx.activation)[:2], None


@triton.jit
def activate(x, LINEAR: tl.constexpr, CUBIC: tl.constexpr):
    """The activation and its slope."""
    share = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
    return x * share, share + x * share * (1 - share) * (LINEAR + 3 * CUBIC * x * x)


@triton.jit
def _gate(
    gates, ups, outs, count, LINEAR: tl.constexpr, CUBIC: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x, up = tl.load(gates + offsets, inside, 0.0).to(tl.float32), tl.load(ups + offsets, inside, 0.0).to(tl.float32)
    active, slope = activate(x, LINEAR, CUBIC)
    if BACKWARD:
        gradient = tl.load(outs + offsets, inside, 0.0).to(tl.float32)
        tl.store(gates + offsets, gradient * up * slope, inside)
        tl.store(ups + offsets, gradient * active, inside)
    tl.store(outs + offsets, active * up, inside)

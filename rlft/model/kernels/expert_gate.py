"""All that lies between an expert's two products: its bias, its gated activation and its routing weight."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.model.kernels.gate import POLYNOMIALS, activate

BLOCK = 1024
CLAMPED = "clamped_swiglu"  # gpt-oss's: gates alternate with ups, both have a limit, and ups are 1 higher


def gate_experts(experts: Any, activation: str, joined: Tensor, owners: Tensor, weights: Tensor) -> Tensor:
    """`joined` [copies, 2 * width] has gates and ups. `owners` and `weights` [copies] are each copy's routing."""
    form = (experts.alpha, 0.0, experts.limit) if activation == CLAMPED else (*POLYNOMIALS[activation], None)
    return _ExpertGate.apply(
        joined.contiguous(), experts.gate_up_proj_bias if experts.has_bias else None, weights, owners, form
    )


class _ExpertGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, bias: Tensor | None, weights: Tensor, owners: Tensor, form: tuple) -> Tensor:
        out = joined.new_empty(len(joined), joined.shape[1] // 2)
        ctx.constants = out.shape[1], *form, BLOCK
        _gate[(len(out),)](joined, bias, weights, owners, out, None, *ctx.constants)
        ctx.save_for_backward(joined, bias, weights, owners)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        joined, bias, weights, owners = ctx.saved_tensors
        weight_grads, bias_grads = torch.empty_like(weights), None
        _gate[(len(joined),)](joined, bias, weights, owners, gradient.contiguous(), weight_grads, *ctx.constants)
        torch.autograd.graph.increment_version(joined)  # it is its own gradient now
        if ctx.needs_input_grad[1]:
            bias_grads = (owners == torch.arange(len(bias), device=bias.device)[:, None]).to(joined.dtype) @ joined
        return joined.detach(), bias_grads, weight_grads, None, None


@triton.jit
def _read(row, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALTERNATE: tl.constexpr):
    if ALTERNATE:
        columns = 2 * first + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.load(row + columns, columns < 2 * WIDTH, 0.0).reshape(BLOCK, 2))
    else:
        columns = first + tl.arange(0, BLOCK)
        gate, up = tl.load(row + columns, columns < WIDTH, 0.0), tl.load(row + WIDTH + columns, columns < WIDTH, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _gate(
    joined, biases, weights, owners, outs, weight_grads,
    WIDTH: tl.constexpr, LINEAR: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Given `weight_grads`, it is the backward pass, and `outs` holds the outputs' gradients."""
    copy = tl.program_id(0).to(tl.int64)
    row, weight, total = (
        joined + copy * 2 * WIDTH,
        tl.load(weights + copy).to(tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        gate, up = _read(row, first, WIDTH, BLOCK, LIMIT is not None)
        if biases is not None:
            own = biases + tl.load(owners + copy) * 2 * WIDTH
            gate_bias, up_bias = _read(own, first, WIDTH, BLOCK, LIMIT is not None)
            gate, up = gate + gate_bias, up + up_bias
        if LIMIT is not None:
            gate_free, up_free = gate <= LIMIT, tl.abs(up) <= LIMIT
            gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        active, slope = activate(gate, LINEAR, CUBIC)
        if weight_grads is None:
            tl.store(outs + copy * WIDTH + columns, active * up * weight, columns < WIDTH)
        else:
            gradient = tl.load(outs + copy * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            total += gradient * active * up
            gate_grad, up_grad = gradient * weight * up * slope, gradient * weight * active
            if LIMIT is None:
                tl.store(row + columns, gate_grad, columns < WIDTH)
                tl.store(row + WIDTH + columns, up_grad, columns < WIDTH)
            else:
                pairs = 2 * first + tl.arange(0, 2 * BLOCK)
                both = tl.interleave(tl.where(gate_free, gate_grad, 0.0), tl.where(up_free, up_grad, 0.0))
                tl.store(row + pairs, both, pairs < 2 * WIDTH)
    if weight_grads is not None:
        tl.store(weight_grads + copy, tl.sum(total))

"""RMSNorm in fp32, rounded once, together with the residual connection around it."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.hardware import processors
from rlft.model.kernels import SumOf

TILE, VALUES_PER_WARP, WARPS_PER_PROCESSOR = 2048, 512, 16


def add_and_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, offset: float, sum_of: SumOf
) -> tuple[Tensor, Tensor]:
    """`hidden + update`, and its norm with the gain `weight + offset`, or 1. One kernel joins their gradients."""
    return _AddAndNorm.apply(hidden.contiguous(), update, weight, epsilon, offset, sum_of)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, update: Any, weight: Any, epsilon: float, offset: float, sum_of: SumOf
    ) -> tuple[Tensor, Tensor]:
        width = hidden.shape[-1]
        count, block = hidden.numel() // width, 1 << (width - 1).bit_length()
        rows = max(TILE // block, 1)
        ctx.tiles, ctx.warps = -(-count // rows), min(rows * block // VALUES_PER_WARP, WARPS_PER_PROCESSOR)
        ctx.constants, ctx.weight, ctx.sum_of = (count, epsilon, offset, width, block, rows), weight, sum_of
        summed, out = hidden if update is None else torch.empty_like(hidden), torch.empty_like(hidden)
        _forward[(ctx.tiles,)](hidden, _dense(update), weight, summed, out, *ctx.constants, num_warps=ctx.warps)
        ctx.save_for_backward(summed)
        ctx.set_materialize_grads(False)
        return summed, out

    @staticmethod
    def backward(ctx: Any, summed_grad: Tensor | None, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (summed,), total, weight_grad = ctx.saved_tensors, ctx.sum_of(ctx.weight), None
        if total is None and ctx.needs_input_grad[2]:
            total = weight_grad = torch.zeros_like(ctx.weight, dtype=torch.float32)
        programs = min(ctx.tiles, processors(summed.device) * (WARPS_PER_PROCESSOR // ctx.warps))
        gradient = torch.empty_like(summed)
        _backward[(programs,)](
            summed, ctx.weight, _dense(summed_grad), _dense(out_grad), gradient, total, *ctx.constants,
            num_warps=ctx.warps,
        )  # fmt: skip
        return gradient, gradient if ctx.needs_input_grad[1] else None, weight_grad, None, None, None


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit
def _tile(first, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, BLOCK)[None, :]
    return rows * WIDTH + columns, (rows < count) & (columns < WIDTH)


@triton.jit
def _inverse_rms(values, epsilon, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.maximum(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon, 1e-30))


@triton.jit
def _gain(weight, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    if weight is None:
        return 1.0
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        return tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["count"])
def _forward(
    hidden, update, weight, summed, out, count, epsilon, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    offsets, inside = _tile(tl.program_id(0) * ROWS, count, WIDTH, BLOCK, ROWS)
    stored = tl.load(hidden + offsets, inside, 0.0)
    if update is not None:
        stored = (stored.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(stored.dtype)
        tl.store(summed + offsets, stored, inside)
    values = stored.to(tl.float32)
    tl.store(out + offsets, values * _inverse_rms(values, epsilon, WIDTH) * _gain(weight, offset, WIDTH, BLOCK), inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    summed, weight, summed_grads, out_grads, gradients, weight_total, count, epsilon, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    gain, total = _gain(weight, offset, WIDTH, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    stages: tl.constexpr = 3 if BLOCK <= 2048 else 2 if BLOCK <= 4096 else 1  # as shared memory allows
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=stages):
        offsets, inside = _tile(first, count, WIDTH, BLOCK, ROWS)
        values = tl.load(summed + offsets, inside, 0.0).to(tl.float32)
        out_grad = tl.load(out_grads + offsets, inside, 0.0).to(tl.float32)
        inverse = _inverse_rms(values, epsilon, WIDTH)
        unit = values * inverse
        gradient = (out_grad * gain - unit * (tl.sum(out_grad * gain * unit, 1, keep_dims=True) / WIDTH)) * inverse
        if summed_grads is not None:
            gradient += tl.load(summed_grads + offsets, inside, 0.0).to(tl.float32)
        tl.store(gradients + offsets, gradient, inside)
        total += out_grad * unit
    if weight_total is not None:
        columns = tl.arange(0, BLOCK)
        tl.atomic_add(weight_total + columns, tl.sum(total, 0), columns < WIDTH, sem="relaxed")

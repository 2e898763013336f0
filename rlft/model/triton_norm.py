"""RMSNorm in fp32, rounded once. Its backward pass reads each input once and keeps the whole GPU busy."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.hardware import processors

TILE, VALUES_PER_WARP, WARPS_PER_PROCESSOR = 2048, 512, 16


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """The gain is `weight + offset`."""
    return _RMSNorm.apply(hidden, weight, epsilon, offset)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        hidden, (width,) = hidden.contiguous(), weight.shape
        out, count, block = torch.empty_like(hidden), hidden.numel() // width, 1 << (width - 1).bit_length()
        rows = max(TILE // block, 1)
        ctx.tiles, ctx.warps = -(-count // rows), min(rows * block // VALUES_PER_WARP, WARPS_PER_PROCESSOR)
        ctx.constants = count, epsilon, offset, width, block, rows
        _forward[(ctx.tiles,)](hidden, weight, out, *ctx.constants, num_warps=ctx.warps)
        ctx.save_for_backward(hidden, weight)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        programs = min(ctx.tiles, processors(hidden.device) * (WARPS_PER_PROCESSOR // ctx.warps))
        hidden_grad = torch.empty_like(hidden)
        parts = weight.new_empty(programs, len(weight), dtype=torch.float32) if ctx.needs_input_grad[1] else None
        _backward[(programs,)](
            hidden, weight, out_grad.contiguous(), hidden_grad, parts, *ctx.constants, num_warps=ctx.warps
        )
        return hidden_grad, None if parts is None else parts.sum(0), None, None


@triton.jit
def _normalised(hidden, first, count, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """A tile's offsets and mask, its rows over their RMS, and the inverse of that."""
    rows, columns = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
    inverse = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon), 0.0)
    return offsets, inside, values * inverse, inverse


@triton.jit
def _gain(weight, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["count"])
def _forward(hidden, weight, out, count, epsilon, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    offsets, inside, unit, _ = _normalised(hidden, tl.program_id(0) * ROWS, count, epsilon, WIDTH, BLOCK, ROWS)
    tl.store(out + offsets, unit * _gain(weight, offset, WIDTH, BLOCK), inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    hidden, weight, out_grads, hidden_grads, weight_parts, count, epsilon, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    gain, total = _gain(weight, offset, WIDTH, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    stages: tl.constexpr = 3 if BLOCK <= 4096 else 1  # wider rows would not fit in shared memory
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=stages):
        offsets, inside, unit, inverse = _normalised(hidden, first, count, epsilon, WIDTH, BLOCK, ROWS)
        out_grad = tl.load(out_grads + offsets, inside, 0.0).to(tl.float32)
        along = tl.sum(out_grad * gain * unit, 1, keep_dims=True) / WIDTH
        tl.store(hidden_grads + offsets, (out_grad * gain - along * unit) * inverse, inside)
        total += out_grad * unit
    if weight_parts is not None:
        columns = tl.arange(0, BLOCK)
        tl.store(weight_parts + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)

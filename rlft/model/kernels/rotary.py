"""Rotary position embedding of the first values of each head."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096


def rotate(states: Tensor, cos: Tensor, sin: Tensor, rotated: int) -> Tensor:
    """`states` is [1, tokens, heads, size]. Of `cos` and `sin` [1, tokens, width] it reads the first `rotated // 2`."""
    return _Rotation.apply(states, cos.contiguous(), sin.contiguous(), rotated // 2, 1.0)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, half: int, sign: float) -> Tensor:
        ctx.back, states = (cos, sin, half, -sign), states.contiguous()
        (heads, size), out = states.shape[-2:], torch.empty_like(states)
        count, block = states.numel() // size, triton.next_power_of_2(size)
        _rotate[(triton.cdiv(count, TILE // block),)](
            states, cos, sin, out, count, sign, heads, size, cos.shape[-1], half, triton.next_power_of_2(half),
            block, TILE // block,
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotation.apply(gradient, *ctx.back), None, None, None, None


@triton.jit(do_not_specialize=["count"])
def _rotate(
    states, cosines, sines, out, count, sign, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    starts, angles = rows.to(tl.int64) * SIZE, rows // HEADS * WIDTH + columns
    own, inside = starts + columns, (rows < count) & (columns < HALF)
    cos, sin = tl.load(cosines + angles, inside).to(tl.float32), tl.load(sines + angles, inside).to(tl.float32) * sign
    x, y = tl.load(states + own, inside).to(tl.float32), tl.load(states + own + HALF, inside).to(tl.float32)
    tl.store(out + own, x * cos - y * sin, inside)
    tl.store(out + own + HALF, y * cos + x * sin, inside)
    if 2 * HALF < SIZE:
        rest = 2 * HALF + tl.arange(0, BLOCK)[None, :]
        kept = (rows < count) & (rest < SIZE)
        tl.store(out + starts + rest, tl.load(states + starts + rest, kept), kept)

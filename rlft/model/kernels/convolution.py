"""A DeltaNet's causal convolution over packed tokens, with its SiLU and the norms of its queries and keys."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.model.kernels.gate import activate
from rlft.model.packing import TokenHistory

ROWS = 32


def convolve(inputs: Tensor, weight: Tensor, history: TokenHistory, key_heads: int) -> Tensor:
    """`inputs` [tokens, heads, size] has all queries, all keys and all values. `weight` is [heads * size, taps]."""
    return _Convolution.apply(inputs.contiguous(), weight.contiguous(), history, key_heads)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, history: TokenHistory, key_heads: int) -> Tensor:
        (tokens, heads, size), out = inputs.shape, torch.empty_like(inputs)
        ctx.history, ctx.grid = history, (triton.cdiv(tokens, ROWS) * heads,)
        ctx.shape = history.sources, tokens, heads, key_heads, size, weight.shape[1], ROWS
        _forward[ctx.grid](inputs, weight, out, *ctx.shape)
        ctx.save_for_backward(inputs, weight)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        sum_grads, gradient = torch.empty_like(inputs), torch.empty_like(inputs)
        weight_grad = weight.new_zeros(weight.T.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        _sum_gradients[ctx.grid](inputs, weight, out_grad.contiguous(), sum_grads, weight_grad, *ctx.shape)
        _input_gradients[ctx.grid](sum_grads, weight, gradient, *ctx.shape)
        taps, readers, sources = ctx.history.jumps
        gradient.flatten(1).index_add_(0, sources, sum_grads.flatten(1)[readers] * weight.T[taps].to(inputs.dtype))
        return gradient, None if weight_grad is None else weight_grad.T, None, None


@triton.jit
def _tile(HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):
    head = tl.program_id(0) % HEADS
    return head, tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS), head * SIZE + tl.arange(0, SIZE)


@triton.jit
def _at(rows, channels, WIDTH: tl.constexpr):
    return rows.to(tl.int64)[:, None] * WIDTH + channels[None, :]


@triton.jit
def _tapped(inputs, sources, tap, tokens, rows, channels, WIDTH: tl.constexpr):
    source = tl.load(sources + tap * tokens + rows, rows < tokens, -1)
    return tl.load(inputs + _at(source, channels, WIDTH), (source >= 0)[:, None], 0.0).to(tl.float32)


@triton.jit
def _activations(inputs, weight, sources, tokens, rows, channels, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    total = tl.zeros((rows.shape[0], channels.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        factor = tl.load(weight + channels * TAPS + tap).to(tl.float32)
        total += _tapped(inputs, sources, tap, tokens, rows, channels, WIDTH) * factor[None, :]
    return activate(total, 1.0, 0.0)


@triton.jit
def _norm_factors(values, head, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr):
    """What makes a query or key a unit vector, and what it is multiplied by then."""
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + 1e-6), tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs, weight, out, sources, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head, rows, channels = _tile(HEADS, SIZE, ROWS)
    values, _ = _activations(inputs, weight, sources, tokens, rows, channels, HEADS * SIZE, TAPS)
    if head < 2 * KEY_HEADS:
        inverse, scale = _norm_factors(values, head, KEY_HEADS, SIZE)
        values *= inverse * scale
    tl.store(out + _at(rows, channels, HEADS * SIZE), values, (rows < tokens)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _sum_gradients(
    inputs, weight, out_grads, sum_grads, weight_grad, sources, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The gradient of the convolution's sums, and of its weight."""
    head, rows, channels = _tile(HEADS, SIZE, ROWS)
    own, inside = _at(rows, channels, HEADS * SIZE), (rows < tokens)[:, None]
    values, slope = _activations(inputs, weight, sources, tokens, rows, channels, HEADS * SIZE, TAPS)
    gradient = tl.load(out_grads + own, inside, 0.0).to(tl.float32)
    if head < 2 * KEY_HEADS:
        inverse, scale = _norm_factors(values, head, KEY_HEADS, SIZE)
        unit = values * inverse
        gradient = (gradient - unit * tl.sum(gradient * unit, 1, keep_dims=True)) * (inverse * scale)
    gradient *= slope
    tl.store(sum_grads + own, gradient, inside)
    if weight_grad is not None:
        for tap in tl.static_range(TAPS):
            part = tl.sum(gradient * _tapped(inputs, sources, tap, tokens, rows, channels, HEADS * SIZE), 0)
            tl.atomic_add(weight_grad + tap * HEADS * SIZE + channels, part, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _input_gradients(
    sum_grads, weight, gradients, sources, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Without what comes back over a history's `jumps`."""
    _, rows, channels = _tile(HEADS, SIZE, ROWS)
    total = tl.zeros((ROWS, SIZE), tl.float32)
    for tap in tl.static_range(TAPS):
        readers = rows + (TAPS - 1 - tap)
        reads = tl.load(sources + tap * tokens + readers, readers < tokens, -1) == rows
        gradient = tl.load(sum_grads + _at(readers, channels, HEADS * SIZE), reads[:, None], 0.0).to(tl.float32)
        total += gradient * tl.load(weight + channels * TAPS + tap).to(tl.float32)[None, :]
    tl.store(gradients + _at(rows, channels, HEADS * SIZE), total, (rows < tokens)[:, None])

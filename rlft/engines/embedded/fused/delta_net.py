# mypy: allow-untyped-defs
"""Gated DeltaNet on its cached state. A program keeps a state in registers while it reads a span, token by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap, sum_parts
from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import StatePool
from rlft.model.families import DeltaNet

TAPS = 4
CHANNELS_PER_PROGRAM = 512


def add_states(pool: StatePool, net: DeltaNet) -> int:
    """The convolution's last inputs, and next to them each head's transposed state."""
    place = pool.add((TAPS - 1, net.module.conv1d.in_channels), torch.float32)
    pool.add((net.value_heads, net.value_size, net.key_size), torch.float32)
    return place


def recur(
    projected: Tensor, net: DeltaNet, pool: StatePool, place: int, batch: PagedBatch, dtype: torch.dtype
) -> Tensor:
    """[tokens, value heads * size], from the parts of in_proj_qkv, in_proj_z, in_proj_b and in_proj_a side by side."""
    parts, tokens, width = projected.shape
    module, spans, channels = net.module, len(batch.bounds) - 1, net.module.conv1d.in_channels
    layout = batch.tables[pool], batch.bounds, batch.positions, projected.stride(0)
    constants = dict(WIDTH=width, CHANNELS=channels, PARTS=parts, **overlap(pool.device))
    mixed = projected.new_empty(tokens, channels, dtype=torch.float32)
    _convolve[spans, triton.cdiv(channels, CHANNELS_PER_PROGRAM)](
        projected, module.conv1d.weight, pool.tensors[place], mixed, *layout, BLOCK=CHANNELS_PER_PROGRAM, **constants
    )
    out = projected.new_zeros(tokens, net.value_heads * net.value_size, dtype=dtype)  # idle tokens stay zero
    _delta_rule[net.value_heads, spans](
        *(projected, mixed, module.A_log, module.dt_bias, module.norm.weight, pool.tensors[place + 1], out),
        *(net.epsilon, *layout),
        KEY_HEADS=net.key_heads,
        HEADS=net.value_heads,
        KEY_SIZE=net.key_size,
        SIZE=net.value_size,
        num_warps=8,
        maxnreg=128,  # so that one program can load its state while another stores
        **constants,
    )
    return out


@triton.jit
def _read_span(table, bounds, positions, span):
    """Its page, its tokens, whether it reads any, and whether it goes on from a state."""
    first = tl.load(bounds + span)
    position = tl.load(positions + first)
    end = tl.where(position >= 0, tl.load(bounds + span + 1), first)
    return tl.load(table + span).to(tl.int64), first, end, position >= 0, position > 0


@triton.jit
def _convolve(
    projected, weight, histories, mixed, table, bounds, positions, stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    page, first, end, is_live, goes_on = _read_span(table, bounds, positions, tl.program_id(0))
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, history, taps = channel < CHANNELS, histories + page * 3 * CHANNELS + channel, weight + 4 * channel
    w0, w1 = tl.load(taps, inside).to(tl.float32), tl.load(taps + 1, inside).to(tl.float32)
    w2, w3 = tl.load(taps + 2, inside).to(tl.float32), tl.load(taps + 3, inside).to(tl.float32)
    await_inputs(OVERLAP)
    x0 = tl.load(history, inside & goes_on, 0.0)
    x1 = tl.load(history + CHANNELS, inside & goes_on, 0.0)
    x2 = tl.load(history + 2 * CHANNELS, inside & goes_on, 0.0)
    for token in range(first, end):
        x3 = sum_parts(projected + token * WIDTH + channel, inside, stride, PARTS)
        y = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        tl.store(mixed + token * CHANNELS + channel, y * tl.sigmoid(y), inside)
        x0, x1, x2 = x1, x2, x3
    tl.store(history, x0, inside & is_live)
    tl.store(history + CHANNELS, x1, inside & is_live)
    tl.store(history + 2 * CHANNELS, x2, inside & is_live)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _delta_rule(
    projected, mixed, log_rates, time_biases, gains, states, out, epsilon, table, bounds, positions, stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    page, first, end, is_live, goes_on = _read_span(table, bounds, positions, tl.program_id(1))
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, KEY_SIZE)[None, :]
    own, paired = head * SIZE + row, head // (HEADS // KEY_HEADS) * KEY_SIZE + column
    rate, time_bias = tl.exp(tl.load(log_rates + head).to(tl.float32)), tl.load(time_biases + head).to(tl.float32)
    gain = tl.load(gains + row).to(tl.float32)
    stored = states + (page * HEADS + head) * SIZE * KEY_SIZE + (row * KEY_SIZE + column)
    await_inputs(OVERLAP)
    state = tl.load(stored, goes_on, 0.0)
    for token in range(first, end):
        inputs, others = mixed + token * CHANNELS, projected + token * WIDTH + CHANNELS
        query, key = _unit(tl.load(inputs + paired)), _unit(tl.load(inputs + KEY_HEADS * KEY_SIZE + paired))
        value = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + own)
        gate = sum_parts(others + own, True, stride, PARTS)
        strength = tl.sigmoid(sum_parts(others + HEADS * SIZE + head, True, stride, PARTS))
        time = sum_parts(others + HEADS * SIZE + HEADS + head, True, stride, PARTS) + time_bias
        state *= tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))))
        state += strength * (value - tl.sum(state * key, 1, keep_dims=True)) * key
        read = tl.sum(state * query, 1, keep_dims=True) * KEY_SIZE**-0.5
        normed = read * tl.rsqrt(tl.sum(read * read, 0, keep_dims=True) / SIZE + epsilon) * gain
        tl.store(out + token * HEADS * SIZE + own, normed * gate * tl.sigmoid(gate))
    tl.store(stored, state, is_live)

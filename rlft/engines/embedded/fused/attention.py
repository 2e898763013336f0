# mypy: allow-untyped-defs
"""Attention of one new token per row, over a cache that holds each prompt once.

A layer's cache is [slots, 2 * kv_heads, head_dim], keys before values. The layout is int32 [rows, 4]: the position of
the row's new token (negative if the row is idle), how many leading positions it shares with its group, the slot of
the first of those, and the slot of its first own position.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap
from rlft.engines.embedded.fused.linear import sum_parts
from rlft.hardware import processors

HEADS_PER_PROGRAM = 4
MAX_SPLITS = 16


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layout: Tensor, rotary: tuple[Tensor, Tensor], attention: Any
) -> Tensor:
    """Finish the QKV product's parts: q and k norms, RoPE, and the cache write. Returns queries [rows, heads, dim]."""
    parts, rows, width = qkv.shape
    _, cached_heads, dim = cache.shape
    heads = width // dim - cached_heads
    queries = cache.new_empty(rows, heads, dim)
    norms = (None, None, 0.0)
    if hasattr(attention, "q_norm"):
        norms = (attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon)
    _rotate_and_store[rows, triton.cdiv(width // dim, HEADS_PER_PROGRAM)](
        *(qkv, queries, cache, layout, *rotary, *norms, qkv.stride(0)),
        HEADS=heads,
        KV_HEADS=cached_heads // 2,
        DIM=dim,
        PARTS=parts,
        BLOCK=HEADS_PER_PROGRAM,
        **overlap(cache.device),
    )
    return queries


def attend(queries: Tensor, cache: Tensor, layout: Tensor, scale: float, window: int | None) -> Tensor:
    """[rows, heads * dim]. The fewer the rows, the more programs share each row's keys."""
    rows, heads, dim = queries.shape
    kv_heads = cache.shape[1] // 2
    splits = min(triton.cdiv(4 * processors(cache.device), rows * kv_heads), MAX_SPLITS)
    means = queries.new_empty(rows * heads, splits, dim, dtype=torch.float32)
    log_masses = queries.new_empty(rows * heads, splits, dtype=torch.float32)
    _attend_split[rows, kv_heads, splits](
        *(queries, cache, layout, means, log_masses, scale, window or 2**30),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        GROUP=max(triton.next_power_of_2(heads // kv_heads), 16),
        BLOCK=128 // cache.itemsize,
        num_warps=2,
        num_stages=3,
        **overlap(cache.device),
    )
    out = queries.new_empty(rows, heads * dim)
    _join_splits[(rows * heads,)](
        means, log_masses, out, splits, DIM=dim, SPLITS=MAX_SPLITS, num_warps=1, **overlap(cache.device)
    )
    return out


@triton.jit
def _read_layout(layout, row):
    fields = layout + 4 * row
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def _rotate_and_store(
    qkv, queries, cache, layout, cosines, sines, q_gain, k_gain, epsilon, stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]  # queries, then keys, then values
    dim = tl.arange(0, DIM)[None, :]
    opposite = (dim + DIM // 2) % DIM
    is_query, is_rotated, exists = head < HEADS, head < HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
    position, shared, _, own_slot = _read_layout(layout, row)
    angles = tl.maximum(position, 0) * DIM + dim
    cos, sin = tl.load(cosines + angles), tl.load(sines + angles) * tl.where(dim < DIM // 2, -1.0, 1.0)
    if q_gain is not None:
        cos *= tl.where(is_query, tl.load(q_gain + dim), tl.load(k_gain + dim))
        sin *= tl.where(is_query, tl.load(q_gain + opposite), tl.load(k_gain + opposite))
    await_inputs(OVERLAP)
    vectors = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = sum_parts(vectors + dim, exists, stride, PARTS)
    rotated = x * cos + sum_parts(vectors + opposite, exists, stride, PARTS) * sin
    if q_gain is not None:
        rotated *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + epsilon)
    x = tl.where(is_rotated, rotated, x)
    tl.store(queries + (row * HEADS + head) * DIM + dim, x, is_query)
    slot = own_slot.to(tl.int64) + position - shared
    tl.store(cache + (slot * 2 * KV_HEADS + head - HEADS) * DIM + dim, x, (head >= HEADS) & exists & (position >= 0))


@triton.jit
def _attend_split(
    queries, cache, layout, means, log_masses, scale, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Online softmax over one stretch of a row's keys, for all the query heads that read them."""
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    member, dim = tl.arange(0, GROUP), tl.arange(0, DIM)[None, :]
    query = row * HEADS + kv_head * (HEADS // KV_HEADS) + member
    exists = member < HEADS // KV_HEADS
    position, shared, shared_slot, own_slot = _read_layout(layout, row)
    length = tl.maximum(position + 1, 0)
    visible = tl.minimum(length, window)
    share = tl.cdiv(visible, splits * BLOCK) * BLOCK
    start = length - visible + split * share
    end = tl.minimum(start + share, length)
    await_inputs(OVERLAP)
    q = tl.load(queries + query[:, None] * DIM + dim, exists[:, None], 0.0)
    peak = tl.full((GROUP,), -1e30, tl.float32)
    mass = tl.zeros((GROUP,), tl.float32)
    total = tl.zeros((GROUP, DIM), tl.float32)
    for first in range(start, end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        slot = index + tl.where(index < shared, shared_slot, own_slot - shared)
        keys = cache + (slot.to(tl.int64)[:, None] * 2 * KV_HEADS + kv_head) * DIM + dim
        scores = tl.dot(q, tl.trans(tl.load(keys, index[:, None] < end, 0.0)), input_precision="ieee")
        scores = tl.where(index[None, :] < end, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(keys + KV_HEADS * DIM, index[:, None] < end, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    mass = tl.maximum(mass, 1.0)  # less only where the stretch is empty
    tl.store(means + (query[:, None] * splits + split) * DIM + dim, total / mass[:, None], exists[:, None])
    tl.store(log_masses + query * splits + split, peak + tl.log(mass), exists)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(means, log_masses, out, splits, DIM: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr):
    query, split, dim = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, DIM)
    await_inputs(OVERLAP)
    log_mass = tl.load(log_masses + query * splits + split, split < splits, -1e30)
    mean = tl.load(means + (query * splits + split[:, None]) * DIM + dim[None, :], split[:, None] < splits, 0.0)
    weights = tl.exp(log_mass - tl.max(log_mass))
    tl.store(out + query * DIM + dim, tl.sum(weights[:, None] * mean, 0) / tl.sum(weights))

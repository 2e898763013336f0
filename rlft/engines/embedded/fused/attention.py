# mypy: allow-untyped-defs
"""Attention over the paged cache. One kernel serves prompts, a group's shared prefix and each sample's own keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap, shared_memory, tanh
from rlft.engines.embedded.paged.attention import Scoring
from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import AttentionPool
from rlft.engines.embedded.paged.tiles import most_parts, tile_queries

LOG2_E = tl.constexpr(math.log2(math.e))
DECODING_KEYS = 32  # per step of the loop, so that more programs fit on a processor


def attend(queries: Tensor, pool: AttentionPool, layer: int, batch: PagedBatch, scoring: Scoring) -> Tensor:
    """As `paged.attention.attend`. Where a query is twice as long as a key, its second half is the head's gate."""
    queries, heads, table = queries.contiguous(), pool.heads, batch.tables[pool]
    (tiles, part_counts), parts = batch.tiles[pool], most_parts(len(queries), batch.decodes)
    means = queries.new_empty(len(queries), heads.queries, parts, heads.size, dtype=torch.float32)
    log_masses = queries.new_empty(means.shape[:3], dtype=torch.float32)
    padded = max(triton.next_power_of_2(heads.size), 16)
    shape = dict(HEADS=heads.queries, SIZE=heads.size, PADDED=padded, STRIDE=queries.shape[2], PARTS=parts)
    _attend_tile[(len(tiles) * heads.keys,)](
        *(queries, pool.tensors[layer], table, tiles, batch.positions, means, log_masses),
        *(table.shape[1], scoring.scale, scoring.softcap, pool.window),
        KEY_HEADS=heads.keys,
        PAGE=pool.page_tokens,
        **_tiling(pool, padded, batch.decodes),
        **shape,
        **overlap(pool.device),
    )
    out = queries.new_empty(len(queries), heads.queries, heads.size)
    block = max(2048 // (parts * padded), 1)
    _join_parts[len(queries), triton.cdiv(heads.queries, block)](
        *(means, log_masses, part_counts, queries, scoring.sinks, out),
        BLOCK=block,
        num_warps=2,
        **shape,
        **overlap(pool.device),
    )
    return out


def _tiling(pool: AttentionPool, padded: int, decodes: bool) -> dict[str, int]:
    """The most keys per step that leave room for several steps' loads in shared memory."""
    queries, width = tile_queries(pool.heads, decodes), padded * pool.heads.dtype.itemsize
    room = (shared_memory(pool.device) or 2**18) // width - queries
    keys = min(pool.page_tokens, max(triton.next_power_of_2(room // 6 + 1) // 2, 16))
    stages = 5 if room >= 6 * keys else 3 if room >= 4 * keys else 1  # a load of keys waits for that of their page
    few, keys = (16, min(keys, DECODING_KEYS)) if decodes else (queries, keys)
    return dict(QUERIES=queries, FEW=few, KEYS=keys, num_warps=8 if queries > 64 else 4, num_stages=stages)


@triton.jit
def _attend_tile(
    queries, cache, table, tiles, positions, means, log_masses, width, scale, softcap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr,
    PAGE: tl.constexpr, PARTS: tl.constexpr, QUERIES: tl.constexpr, FEW: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile for one key head. Most tiles of a decoding step have one token, and need only `FEW` queries."""
    tile, key_head = tiles + tl.program_id(0) // KEY_HEADS * 6, tl.program_id(0) % KEY_HEADS
    count = tl.load(tile + 1)
    if count == 0:
        await_inputs(OVERLAP)
    elif FEW < QUERIES and count * (HEADS // KEY_HEADS) <= FEW:
        _attend(
            queries, cache, table, tile, positions, means, log_masses, width, scale, softcap, window, key_head,
            HEADS, KEY_HEADS, SIZE, PADDED, STRIDE, PAGE, PARTS, FEW, KEYS, OVERLAP,
        )  # fmt: skip
    else:
        _attend(
            queries, cache, table, tile, positions, means, log_masses, width, scale, softcap, window, key_head,
            HEADS, KEY_HEADS, SIZE, PADDED, STRIDE, PAGE, PARTS, QUERIES, KEYS, OVERLAP,
        )  # fmt: skip


@triton.jit
def _attend(
    queries, cache, table, tile, positions, means, log_masses, width, scale, softcap, window, key_head,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr,
    PAGE: tl.constexpr, PARTS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Online softmax in base 2."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    member, key, dim = tl.arange(0, QUERIES), tl.arange(0, KEYS), tl.arange(0, PADDED)[None, :]
    token, exists = tl.load(tile) + member // GROUP, member < tl.load(tile + 1) * GROUP
    query = token * HEADS + key_head * GROUP + member % GROUP
    position = tl.load(positions + token, exists, -1)
    table += tl.load(tile + 2) * width
    start, end = tl.load(tile + 3) * PAGE, tl.minimum(tl.load(tile + 4) * PAGE, tl.max(position) + 1)
    part = query * PARTS + tl.load(tile + 5)
    await_inputs(OVERLAP)
    q = tl.load(queries + query[:, None] * STRIDE + dim, exists[:, None] & (dim < SIZE), 0.0)
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for first in range(start, end, KEYS):
        page = tl.load(table + first // PAGE).to(tl.int64)
        keys = cache + ((page * 2 * KEY_HEADS + key_head) * PAGE + first % PAGE) * SIZE + (key[:, None] * SIZE + dim)
        scores = tl.dot(q, tl.trans(tl.load(keys, dim < SIZE, 0.0)), input_precision="ieee")
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
        distance = (position - first)[:, None] - key[None, :]
        visible = distance >= 0
        if window is not None:
            visible &= distance < window
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(keys + KEY_HEADS * PAGE * SIZE, dim < SIZE, 0.0)
        total = tl.dot(weights.to(q.dtype), values, total * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    mass = tl.maximum(mass, 0.5)  # it is at least 1 wherever a key was visible
    tl.store(means + part[:, None] * SIZE + dim, total / mass[:, None], exists[:, None] & (dim < SIZE))
    tl.store(log_masses + part, peak + tl.log2(mass), exists)


@triton.jit
def _join_parts(
    means, log_masses, part_counts, queries, sinks, out,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None, None]
    part, dim = tl.arange(0, PARTS)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    query, inside = token * HEADS + head, (head < HEADS) & (dim < SIZE)
    is_written = (head < HEADS) & (part < tl.load(part_counts + token))
    await_inputs(OVERLAP)
    log_mass = tl.load(log_masses + query * PARTS + part, is_written, -1e30)
    mean = tl.load(means + (query * PARTS + part) * SIZE + dim, is_written & inside, 0.0)
    peak = tl.max(log_mass, 1, keep_dims=True)
    weights = tl.exp2(log_mass - peak)
    mass = tl.sum(weights, 1, keep_dims=True)
    if sinks is not None:
        sink = tl.load(sinks + head, head < HEADS, 0.0).to(tl.float32) * LOG2_E
        mass += tl.exp2(tl.minimum(sink - peak, 100.0))
    result = tl.sum(weights * mean, 1, keep_dims=True) / mass
    if STRIDE > SIZE:
        result *= tl.sigmoid(tl.load(queries + query * STRIDE + SIZE + dim, inside, 0.0).to(tl.float32))
    tl.store(out + query * SIZE + dim, result, inside)

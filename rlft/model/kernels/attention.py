"""Flash attention over a packed pass, in which rows read their shared prompt where it lies.

A tile's query rows run over (token, head of one key head's group), so that short segments still fill their tiles and a
key's gradient sums over its heads by itself. Scores are in base 2.
"""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.hardware import gpu_generation
from rlft.model.packing import ScoreRule, Segments, to_device

LOG2_E = tl.constexpr(1 / math.log(2))


class Tiling(NamedTuple):
    own: int  # the rows or keys whose result a program writes
    step: int  # how many of the other kind it reads at a time
    options: dict[str, int]


# For the forward and the backward pass, by head size. Up to 128, each leaves room for two programs on a processor, so
# that one's products overlap the other's softmax.
HOPPER = {
    128: (
        Tiling(128, 64, {"num_warps": 8, "num_stages": 2, "maxnreg": 128}),
        Tiling(64, 64, {"num_warps": 4, "num_stages": 2}),
    ),
    256: (Tiling(128, 64, {"num_warps": 8, "num_stages": 2}), Tiling(32, 32, {"num_warps": 4, "num_stages": 2})),
    512: (Tiling(64, 64, {"num_warps": 8, "num_stages": 1}), Tiling(16, 32, {"num_warps": 4, "num_stages": 2})),
}
# These fit in 99 KiB of shared memory.
PORTABLE = {
    128: (Tiling(64, 64, {"num_warps": 4, "num_stages": 2}), Tiling(64, 32, {"num_warps": 4, "num_stages": 2})),
    256: (Tiling(64, 32, {"num_warps": 4, "num_stages": 2}), Tiling(32, 32, {"num_warps": 8, "num_stages": 1})),
    512: (Tiling(16, 32, {"num_warps": 4, "num_stages": 1}), Tiling(16, 16, {"num_warps": 4, "num_stages": 1})),
}


def choose_tilings(query: Tensor) -> tuple[Tiling, Tiling]:
    return (HOPPER if gpu_generation(query.device) == 9 else PORTABLE)[max(query.shape[-1], 128)]


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: ScoreRule) -> Tensor:
    """All tensors are [tokens, heads, head size]. The head size is a power of two."""
    return _PackedAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), rule.sinks, segments, rule)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, segments: Segments, rule: ScoreRule
    ) -> Tensor:
        (tokens, kv_heads, size), (tiling, ctx.tiling) = key.shape, choose_tilings(query)
        group = query.shape[1] // kv_heads
        out, log_sums = torch.empty_like(query), query.new_empty(kv_heads, tokens * group, dtype=torch.float32)
        ctx.segments, ctx.group, ctx.window = segments, group, rule.window
        ctx.shape = tokens, float(rule.scale), rule.window, rule.softcap, kv_heads, group, size
        tiles = _query_tiles(segments, group, tiling.own)
        _forward[(len(tiles) * kv_heads,)](
            query, key, value, sinks, out, log_sums, tiles, *ctx.shape, *tiling[:2], **tiling.options
        )
        ctx.save_for_backward(query, key, value, sinks, out, log_sums)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, out, log_sums), out_grad = ctx.saved_tensors, out_grad.contiguous()
        means, query_grad, sink_grad = torch.empty_like(log_sums), torch.empty_like(query), None
        sums = key.new_zeros(2, *key.shape, dtype=torch.float32)  # each sample of a group adds to its prompt's keys
        _mean_slopes[triton.cdiv(means.shape[1], 32), len(means)](out, out_grad, means, len(key), *ctx.shape[-3:], 32)
        by_key = _key_tiles(ctx.segments, ctx.window, ctx.tiling.own)
        by_query = _query_tiles(ctx.segments, ctx.group, ctx.tiling.own)
        _backward[((len(by_key) + len(by_query)) * len(means),)](
            query, key, value, out_grad, log_sums, means, query_grad, *sums, by_key, by_query, len(by_key),
            *ctx.shape, *ctx.tiling[:2], **ctx.tiling.options,
        )  # fmt: skip
        if ctx.needs_input_grad[3]:
            by_head = len(means), -1, ctx.group
            weights = (sinks.float().view(by_head) - log_sums.view(by_head) * math.log(2)).exp()
            sink_grad = -(weights * means.view(by_head)).sum(1).flatten()
        return query_grad, *sums.to(key.dtype), sink_grad, None, None


@lru_cache(maxsize=8)  # the layers of a pass share their tiles
def _query_tiles(segments: Segments, group: int, size: int) -> Tensor:
    tiles = _cut(segments, np.array(segments.lengths) * group, size)
    *_, shared, first = tiles.T
    return _costliest_first(tiles, shared + first // group, segments)


@lru_cache(maxsize=4)
def _key_tiles(segments: Segments, window: int | None, size: int) -> Tensor:
    tiles = _cut(segments, np.array(segments.key_lengths), size)
    if window:  # a sample sees only the end of its prompt
        tiles = tiles[tiles[:, 3] - tiles[:, 4] - size + 1 < window]
    _, length, _, shared, first = tiles.T
    return _costliest_first(tiles, length - np.maximum(first - shared, 0), segments)


def _cut(segments: Segments, extents: np.ndarray, size: int) -> np.ndarray:
    """[tiles, 5]: each tile's segment as `Segments.spans` gives it, and the tile's first row or key in it."""
    firsts = [np.arange(0, extent, size) for extent in extents]
    return np.column_stack([np.repeat(segments.spans, [len(part) for part in firsts], 0), np.concatenate(firsts)])


def _costliest_first(tiles: np.ndarray, costs: np.ndarray, segments: Segments) -> Tensor:
    """Otherwise a long tile could start last, and leave the rest of the GPU waiting."""
    return to_device(torch.from_numpy(tiles[np.argsort(-costs, kind="stable")]).int(), segments.device)


@triton.jit
def _read_tile(tiles, index):
    fields = tiles + 5 * index
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)


@triton.jit
def _row_offsets(rows, start, kv_head, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr):
    heads = ((start + rows // GROUP) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    return heads[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _key_offsets(positions, start, shared_start, shared, kv_head, KV_HEADS: tl.constexpr, SIZE: tl.constexpr):
    tokens = positions + tl.where(positions < shared, shared_start, start - shared)
    return (tokens * KV_HEADS + kv_head)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _capped(scores, scale, SOFTCAP: tl.constexpr):
    """The scores, still to be scaled, and their slopes."""
    if SOFTCAP is None:
        return scores, 1.0
    else:
        tanh = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
        return tanh * (SOFTCAP / scale), 1 - tanh * tanh


@triton.jit
def _masked(scores, distances, window):
    """`distances` run from each key to its query."""
    visible = distances >= 0
    if window is not None:
        visible &= distances < window
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _key_range(first, length, shared, window, GROUP: tl.constexpr, OWN: tl.constexpr):
    """The positions of the first and last key that a tile of query rows sees, and of the first that not all do."""
    lowest, highest = shared + first // GROUP, shared + tl.minimum((first + OWN - 1) // GROUP, length - 1)
    if window is None:
        return 0, highest, lowest + 1
    else:
        return tl.maximum(lowest - window + 1, 0), highest, 0


@triton.jit(do_not_specialize=["tokens", "window"])
def _forward(
    queries, keys, values, sinks, out, log_sums, tiles, tokens, scale, window, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    start, length, shared_start, shared, first = _read_tile(tiles, tl.program_id(0) // KV_HEADS)
    kv_head = tl.program_id(0) % KV_HEADS
    rows = tl.minimum(first + tl.arange(0, OWN), length * GROUP - 1)  # those past the end repeat the last
    own = _row_offsets(rows, start, kv_head, KV_HEADS, GROUP, SIZE)
    q = tl.load(queries + own)
    peak, mass = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    if sinks is not None:
        peak, mass = tl.load(sinks + kv_head * GROUP + rows % GROUP).to(tl.float32) * LOG2_E, mass + 1
    total = tl.zeros((OWN, SIZE), tl.float32)
    begin, last, edge = _key_range(first, length, shared, window, GROUP, OWN)
    for position in range(begin, last + 1, STEP):
        positions = position + tl.arange(0, STEP)
        other = _key_offsets(tl.minimum(positions, last), start, shared_start, shared, kv_head, KV_HEADS, SIZE)
        scores, _ = _capped(tl.dot(q, tl.load(keys + other).T), scale, SOFTCAP)
        if position + STEP > edge:
            scores = _masked(scores, (shared + rows // GROUP)[:, None] - positions[None, :], window)
        higher = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights, decay = tl.exp2(scores * (scale * LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(q.dtype), tl.load(values + other), total * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    tl.store(out + own, total * (1 / mass)[:, None])
    tl.store(log_sums + (kv_head * tokens + start) * GROUP + rows, peak + tl.log2(mass))


@triton.jit(do_not_specialize=["tokens"])
def _mean_slopes(
    out, out_grads, means, tokens, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr
):
    """Each row's mean, under its attention, of the gradient with respect to its weights."""
    rows, kv_head = tl.minimum(tl.program_id(0) * OWN + tl.arange(0, OWN), tokens * GROUP - 1), tl.program_id(1)
    own = _row_offsets(rows, 0, kv_head, KV_HEADS, GROUP, SIZE)
    products = tl.load(out + own).to(tl.float32) * tl.load(out_grads + own).to(tl.float32)
    tl.store(means + kv_head * tokens * GROUP + rows, tl.sum(products, 1))


@triton.jit(do_not_specialize=["key_tile_count", "tokens", "window"])
def _backward(
    queries, keys, values, out_grads, log_sums, means, query_grads, key_grads, value_grads,
    key_tiles, query_tiles, key_tile_count, tokens, scale, window, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One launch, so that the many short tiles of queries fill the gaps between the few long ones of keys."""
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    inputs = queries, keys, values, out_grads, log_sums + kv_head * tokens * GROUP, means + kv_head * tokens * GROUP
    if index < key_tile_count:
        tile = _read_tile(key_tiles, index)
        _key_gradients(
            inputs, key_grads, value_grads, tile, kv_head, scale, window, SOFTCAP, KV_HEADS, GROUP, SIZE, OWN, STEP
        )
    else:
        tile = _read_tile(query_tiles, index - key_tile_count)
        _query_gradients(inputs, query_grads, tile, kv_head, scale, window, SOFTCAP, KV_HEADS, GROUP, SIZE, OWN, STEP)


@triton.jit
def _key_gradients(
    inputs, key_grads, value_grads, tile, kv_head, scale, window, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    queries, keys, values, out_grads, log_sums, means = inputs
    start, length, shared_start, shared, first = tile
    positions, last = first + tl.arange(0, OWN), shared + length - 1
    own = _key_offsets(tl.minimum(positions, last), start, shared_start, shared, kv_head, KV_HEADS, SIZE)
    k, v = tl.load(keys + own), tl.load(values + own)
    k_total, v_total = tl.zeros((OWN, SIZE), tl.float32), tl.zeros((OWN, SIZE), tl.float32)
    end, edge = length * GROUP, (first + OWN - 1 - shared) * GROUP  # rows from `edge` on see all these keys
    if window is not None:
        end, edge = tl.minimum(end, edge + window * GROUP), end
    for row in range(tl.maximum(first - shared, 0) * GROUP, end, STEP):
        rows = row + tl.arange(0, STEP)
        other = _row_offsets(tl.minimum(rows, end - 1), start, kv_head, KV_HEADS, GROUP, SIZE)
        q, out_grad = tl.load(queries + other), tl.load(out_grads + other)
        log_sum = tl.load(log_sums + start * GROUP + rows, rows < end, float("inf"))
        mean = tl.load(means + start * GROUP + rows, rows < end, 0.0)
        scores, cap_slopes = _capped(tl.dot(k, q.T), scale, SOFTCAP)
        if row < edge:
            reach = None if window is None else window * GROUP
            scores = _masked(scores, rows[None, :] - ((positions - shared) * GROUP)[:, None], reach)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[None, :])
        v_total = tl.dot(weights.to(q.dtype), out_grad, v_total)
        slopes = weights * (tl.dot(v, out_grad.T) - mean[None, :]) * cap_slopes
        k_total = tl.dot(slopes.to(q.dtype), q, k_total)
    tl.atomic_add(key_grads + own, k_total * scale, (positions <= last)[:, None], sem="relaxed")
    tl.atomic_add(value_grads + own, v_total, (positions <= last)[:, None], sem="relaxed")


@triton.jit
def _query_gradients(
    inputs, query_grads, tile, kv_head, scale, window, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    queries, keys, values, out_grads, log_sums, means = inputs
    start, length, shared_start, shared, first = tile
    rows = tl.minimum(first + tl.arange(0, OWN), length * GROUP - 1)
    own = _row_offsets(rows, start, kv_head, KV_HEADS, GROUP, SIZE)
    q, out_grad = tl.load(queries + own), tl.load(out_grads + own)
    log_sum, mean = tl.load(log_sums + start * GROUP + rows), tl.load(means + start * GROUP + rows)
    total = tl.zeros((OWN, SIZE), tl.float32)
    begin, last, edge = _key_range(first, length, shared, window, GROUP, OWN)
    for position in range(begin, last + 1, STEP):
        positions = position + tl.arange(0, STEP)
        other = _key_offsets(tl.minimum(positions, last), start, shared_start, shared, kv_head, KV_HEADS, SIZE)
        k, v = tl.load(keys + other), tl.load(values + other)
        scores, cap_slopes = _capped(tl.dot(q, k.T), scale, SOFTCAP)
        if position + STEP > edge:
            scores = _masked(scores, (shared + rows // GROUP)[:, None] - positions[None, :], window)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
        slopes = weights * (tl.dot(out_grad, v.T) - mean[:, None]) * cap_slopes
        total = tl.dot(slopes.to(q.dtype), k, total)
    tl.store(query_grads + own, total * scale)

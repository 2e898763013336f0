# mypy: allow-untyped-defs
"""All that lies between the QKV product and attention: the heads' norms, RoPE, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap, sum_parts
from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import AttentionPool
from rlft.model.families import Attention


def rotate_and_store(
    qkv: Tensor,
    attention: Attention,
    norm_constants: tuple[float, float],
    rotations: Tensor,
    pool: AttentionPool,
    layer: int,
    batch: PagedBatch,
) -> Tensor:
    """Queries [tokens, heads, size], each followed by its gate if it has one.

    `qkv` is the product's parts, and `rotations` each position's cosines and then its sines, [positions, rotated].
    """
    parts, tokens, width = qkv.shape
    size, table = attention.size, batch.tables[pool]
    queries = qkv.new_empty(tokens, attention.heads, size * (1 + attention.gated), dtype=pool.heads.dtype)
    gains = (norm and norm.weight for norm in (attention.q_norm, attention.k_norm))
    block = 4 if batch.decodes else 8
    _rotate_and_store[tokens, triton.cdiv(width // size, block)](
        *(qkv, queries, pool.tensors[layer], table, batch.positions, batch.owners, rotations, *gains),
        *(qkv.stride(0), table.shape[1], *norm_constants),
        HEADS=attention.heads * (1 + attention.gated),
        KEY_HEADS=attention.kv_heads if attention.source is None else 0,
        SIZE=size,
        ROTATED=attention.rotated,
        GATED=attention.gated,
        NORMS_VALUES=attention.v_norm is not None,
        PAGE=pool.page_tokens,
        PARTS=parts,
        BLOCK=block,
        **overlap(pool.device),
    )
    return queries


@triton.jit
def _gain(q_gain, k_gain, is_query, dim, offset):
    gain = tl.load(q_gain + dim).to(tl.float32)
    if k_gain is not None:
        gain = tl.where(is_query, gain, tl.load(k_gain + dim).to(tl.float32))
    return gain + offset


@triton.jit
def _rotate_and_store(
    qkv, queries, cache, table, positions, owners, rotations, q_gain, k_gain, stride, width, epsilon, offset,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, GATED: tl.constexpr,
    NORMS_VALUES: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = ROTATED // 2
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]  # queries with their gates, then keys, then values
    dim = tl.arange(0, SIZE)[None, :]
    opposite = (dim + HALF) % ROTATED
    is_query, is_value, exists = head < HEADS, head >= HEADS + KEY_HEADS, head < HEADS + 2 * KEY_HEADS
    is_rotated = head < HEADS + KEY_HEADS
    if GATED:
        is_rotated &= (head >= HEADS) | (head % 2 == 0)
    position = tl.load(positions + token)
    is_live, position = position >= 0, tl.maximum(position, 0)
    page = tl.load(table + tl.load(owners + token) * width + position // PAGE).to(tl.int64)
    angles = rotations + position * ROTATED + dim % HALF
    cos = tl.load(angles, dim < ROTATED, 1.0)
    sin = tl.load(angles + HALF, dim < ROTATED, 0.0) * tl.where(dim < HALF, -1.0, 1.0)
    if q_gain is not None:
        cos *= _gain(q_gain, k_gain, is_query, dim, offset)
        sin *= _gain(q_gain, k_gain, is_query, opposite, offset)
    await_inputs(OVERLAP)
    vectors = qkv + (token * (HEADS + 2 * KEY_HEADS) + head) * SIZE
    x = sum_parts(vectors + dim, exists, stride, PARTS)
    result = tl.where(is_rotated, x * cos + sum_parts(vectors + opposite, exists, stride, PARTS) * sin, x)
    if q_gain is not None:
        is_normed = is_rotated | is_value if NORMS_VALUES else is_rotated
        result *= tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon), 1.0)
    tl.store(queries + (token * HEADS + head) * SIZE + dim, result, is_query)
    slot = (page * 2 * KEY_HEADS + head - HEADS) * PAGE + position % PAGE
    tl.store(cache + slot * SIZE + dim, result, (head >= HEADS) & exists & is_live)

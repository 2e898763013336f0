"""Attention over a packed pass, in which each row sees its shared prompt and itself."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlft.hardware import gpu_generation, runs_triton
from rlft.model.packing import ScoreRule, Segments

# Not cuDNN's, which plans again for each new length.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PACKED_ATTENTION = "rlft_packed"
MASK_ROWS = 512  # queries that attend at once where that needs a mask, which thus grows only with the keys
# torch 2.11 takes grouped heads without being told, and has no such parameter.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # squeeze, unlike [0], has a backward pass that copies nothing.
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, segments, ScoreRule(scaling, sliding_window, softcap, s_aux))[None], None


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: ScoreRule) -> Tensor:
    """All tensors are [tokens, heads, head size]."""
    return _fastest(query, segments, rule)(query, key, value, segments, rule)


def _fastest(query: Tensor, segments: Segments, rule: ScoreRule) -> Callable[..., Tensor]:
    size, generation = query.shape[-1], 0 if query.dtype == torch.float32 else gpu_generation(query.device)
    has_flash = generation >= 8 and size % 8 == 0 and size <= 256 and rule.is_plain
    # Our offsets have 32 bits.
    has_own = generation and runs_triton(query.device) and size in (16, 32, 64, 128, 256, 512) and query.numel() < 2**31
    # FlashAttention 2 predates Hopper's instructions, but its backward pass is faster for wide heads on long samples.
    own_is_faster = generation == 9 and (size < 256 or rule.window or max(segments.lengths) <= 2048)
    if has_own and (own_is_faster or not has_flash):
        from rlft.model.kernels import attention

        return attention.attend
    return _flash if has_flash else _segment_by_segment


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: ScoreRule) -> Tensor:
    key, value = (states.index_select(0, segments.key_index) for states in (key, value))
    (query_starts, key_starts), reach = segments.bounds, (rule.window - 1 if rule.window else -1, 0)
    output = varlen_attn(
        query, key, value, query_starts, key_starts, max(segments.lengths), max(segments.key_lengths),
        scale=rule.scale, window_size=reach, **_GROUPED_HEADS,
    )  # fmt: skip
    assert isinstance(output, Tensor)
    return output


def _segment_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: ScoreRule) -> Tensor:
    key, value = (states.index_select(0, segments.key_index) for states in (key, value))
    if query.is_cuda:  # the only CUDA kernel that takes a mask without storing all scores needs equal head counts
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    queries = query.transpose(0, 1)[None].split(segments.lengths, 2)
    keys, values = (states.transpose(0, 1)[None].split(segments.key_lengths, 2) for states in (key, value))
    attention = partial(scaled_dot_product_attention, scale=rule.scale, enable_gqa=not query.is_cuda)
    if not rule.is_plain:  # recomputed, or all scores would be kept
        attention = partial(checkpoint, _by_scores, rule, use_reentrant=False, preserve_rng_state=False)
    outputs, window = [], rule.window
    for own_query, own_key, own_value in zip(queries, keys, values, strict=True):
        length, end = own_key.shape[2], own_key.shape[2] - own_query.shape[2]
        if rule.is_plain and not end and length <= (window or length):
            outputs.append(attention(own_query, own_key, own_value, is_causal=True))
            continue
        for block in own_query.split(MASK_ROWS, 2):
            start, end = max(0, end + 1 - (window or length)), end + block.shape[2]
            mask = _mask(segments, block.shape[2], end - start, window, query)
            outputs.append(attention(block, own_key[:, :, start:end], own_value[:, :, start:end], mask))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1)


def _by_scores(rule: ScoreRule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The tensors are [1, heads, tokens, head size]."""
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * rule.scale
    scores = mask + (rule.softcap * (scores / rule.softcap).tanh() if rule.softcap else scores)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


def _mask(segments: Segments, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """For queries that are the last of their keys. Each is a corner of the largest, which alone a pass keeps.

    It is additive, because SDPA would turn a boolean mask into a new additive one for every layer to keep.
    """
    shape = min(MASK_ROWS, max(segments.lengths)), max(segments.key_lengths)
    if like.is_cuda:  # whose kernel cannot read a corner, which is not aligned
        shape = queries, keys
    if (shape, window) not in segments.masks:
        rows, columns = shape
        visible = torch.ones(shape, dtype=torch.bool, device=like.device).tril_(columns - rows)
        if window:
            visible.triu_(columns - rows - window + 1)
        segments.masks[shape, window] = like.new_full(shape, -torch.inf).masked_fill_(visible, 0)
    return segments.masks[shape, window][-queries:, -keys:]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)

"""Attention over a packed pass, in which each row sees its shared prompt and itself."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlft.model.packing import Segments

# Not cuDNN's, which plans again for each new length.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PACKED_ATTENTION = "rlft_packed"
# Families whose only mixing across tokens is plain or windowed attention. The tests prove each one exact.
PACKABLE = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "granite", "phi", "phi3", "smollm3"}
)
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
    **_: Any,
) -> tuple[Tensor, None]:
    # squeeze, unlike [0], has a backward pass that copies nothing.
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
    attend = _flash if _has_flash(query) else _segment_by_segment
    return attend(query, key, value, segments, scaling, sliding_window)[None], None


def _has_flash(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[-1] % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    longest = max(segments.query_lengths), max(segments.key_lengths)
    reach = (window - 1 if window else -1, 0)
    output = varlen_attn(
        query, key, value, segments.query_starts, segments.key_starts, *longest,
        scale=scale, window_size=reach, **_GROUPED_HEADS,
    )  # fmt: skip
    assert isinstance(output, Tensor)
    return output


def _segment_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    if window not in segments.masks:
        shapes = zip(segments.query_lengths, segments.key_lengths, strict=True)
        segments.masks[window] = [_causal_mask(queries, keys, window, query) for queries, keys in shapes]
    if query.is_cuda:  # the only CUDA kernel that takes a mask without storing all scores needs equal head counts
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)
    keys, values = (states.transpose(0, 1)[None].split(segments.key_lengths, 2) for states in (key, value))
    outputs = [
        scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=not query.is_cuda)
        for inputs in zip(queries, keys, values, segments.masks[window], strict=True)
    ]
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1)


def _causal_mask(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """Additive, because SDPA would turn a boolean mask into a new additive one for every layer to keep."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    return like.new_zeros(queries, keys).masked_fill_(~visible, -torch.inf)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)

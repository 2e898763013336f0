"""Attention over a paged cache in plain torch: for devices without Triton, and the kernel's reference."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import AttentionPool

BLOCK = 256  # of a prompt's queries at once, so that memory grows only with the keys


@dataclass(frozen=True)
class Scoring:
    """See `rlft.model.families.Attention`."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None


def attend(queries: Tensor, pool: AttentionPool, layer: int, batch: PagedBatch, scoring: Scoring) -> Tensor:
    """[tokens, heads, size], like the queries. Their own keys are already in the cache."""
    cache, outputs = pool.tensors[layer], torch.empty_like(queries)
    if batch.decodes:
        for spans, pages, offsets in batch.gathers[pool]:
            positions, states = batch.positions[spans] - offsets, _gather(cache, pages)
            outputs[spans] = _attend(queries[spans, None], positions[:, None], states, pool.window, scoring)[:, 0]
        return outputs
    for span, (first, end) in enumerate(pairwise(batch.bounds.tolist())):
        start = int(batch.positions[first]) - first  # a token's position is this plus its place in the batch
        states = _gather(cache, batch.tables[pool][span, None, : pool.pages_for(start + end)])
        for block in (slice(each, min(each + BLOCK, end)) for each in range(first, end, BLOCK)):
            offset = pool.first_visible(start + block.start) * pool.page_tokens
            positions, seen = batch.positions[None, block] - offset, states[:, :, offset : start + block.stop]
            outputs[block] = _attend(queries[None, block], positions, seen, pool.window, scoring)[0]
    return outputs


def _gather(cache: Tensor, table: Tensor) -> Tensor:
    """[2 * key heads, spans, tokens, size] in fp32."""
    heads, size = cache.shape[1], cache.shape[3]
    places = table * heads + torch.arange(heads, device=table.device)[:, None, None]
    return cache.flatten(0, 1).index_select(0, places.flatten()).view(heads, len(table), -1, size).float()


def _attend(queries: Tensor, positions: Tensor, states: Tensor, window: int | None, scoring: Scoring) -> Tensor:
    """Queries are [spans, tokens, heads, size], and their positions [spans, tokens]."""
    keys, values = states.chunk(2)
    grouped = queries.unflatten(2, (len(keys), -1)).permute(2, 0, 1, 3, 4)  # [key heads, spans, tokens, group, size]
    distance = positions[..., None, None].clamp(min=0) - torch.arange(keys.shape[2], device=keys.device)
    mask = torch.where((distance >= 0) & (distance < (window or keys.shape[2])), 0.0, -torch.inf)
    mask = mask.expand(-1, -1, grouped.shape[3], -1).flatten(1, 2)[None]
    scaled = (grouped.float() * scoring.scale).flatten(2, 3)
    if not scoring.softcap and scoring.sinks is None:  # faster, since it never holds all the scores
        outputs = scaled_dot_product_attention(scaled, keys, values, mask, scale=1.0).reshape(grouped.shape)
    else:
        scores = scaled @ keys.mT
        scores = mask + ((scores / scoring.softcap).tanh() * scoring.softcap if scoring.softcap else scores)
        outputs = (scores.softmax(-1) @ values).view(grouped.shape)
        if scoring.sinks is not None:
            log_masses = scores.logsumexp(-1).view(*grouped.shape[:4], 1)
            outputs *= (log_masses - scoring.sinks.view(len(keys), 1, 1, -1, 1)).sigmoid()
    return outputs.permute(1, 2, 0, 3, 4).flatten(2, 3).to(queries.dtype)

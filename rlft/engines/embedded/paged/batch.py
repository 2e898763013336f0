"""The tokens of one call to the model, and where their pages are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlft.engines.embedded.paged.cache import Context
from rlft.engines.embedded.paged.pool import NO_PAGE, AttentionPool, PagePool
from rlft.engines.embedded.paged.tiles import decoding_tiles, prefill_tiles

IDLE = -(2**30)  # a position that stays negative however often it is advanced
SMALLEST_SIZE = 16  # fewer rows are no faster
GATHERED_VALUES = {"cpu": 2**21, "cuda": 2**26}  # the most that plain attention copies out of a layer's cache at once


class TokenSpan(NamedTuple):
    """Tokens for a context to read."""

    context: Context
    start: int
    token_ids: Sequence[int]


class Gather(NamedTuple):
    """Decoding spans of similar length, whose pages plain attention copies side by side."""

    spans: Tensor
    pages: Tensor  # [spans, width], from the first one in each span's window
    offsets: Tensor  # [spans]: the position at which that page starts


@dataclass(frozen=True)
class PagedBatch:
    """Spans laid end to end. Tensors are int32. In decoding, each span is one token."""

    decodes: bool
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], negative for an idle one
    owners: Tensor  # [tokens]: each one's span
    bounds: Tensor  # [spans + 1]: where each span starts
    tables: dict[PagePool, Tensor]  # [spans, width]: each span's pages
    tiles: dict[PagePool, tuple[Tensor, Tensor]]  # the attention kernel's work; see `tiles`
    gathers: dict[PagePool, list[Gather]]  # plain attention's work in decoding

    @classmethod
    def of(cls, spans: Sequence[TokenSpan], decodes: bool, width: int, for_kernels: bool) -> "PagedBatch":
        """Kernels get a batch of one of a few sizes, filled up with idle tokens."""
        pools, counts = list(spans[0].context.pages), [len(span.token_ids) for span in spans]
        device, total = pools[0].device, sum(counts)
        size = padded_size(total) if for_kernels else total
        rows = size if decodes else len(spans)
        bounds = np.arange(size + 1) if decodes else np.cumsum([0, *counts])
        owners, starts = np.repeat(np.arange(len(spans)), counts), np.array([span.start for span in spans])
        columns = np.array([[0], [IDLE], [0]]).repeat(size, 1)
        ids = list(chain.from_iterable(span.token_ids for span in spans))
        columns[:, :total] = ids, starts[owners] + np.arange(total) - bounds[owners], owners
        tables, tiles, gathers = {}, dict[PagePool, tuple[Tensor, Tensor]](), dict[PagePool, list[Gather]]()
        for pool in pools:
            table = np.zeros((rows, width if isinstance(pool, AttentionPool) else 1), np.int32)
            for row, span in zip(table, spans, strict=False):
                row[: len(span.context.pages[pool])] = span.context.pages[pool]
            tables[pool] = upload(table, device)
            if for_kernels and isinstance(pool, AttentionPool):
                work, parts = (
                    decoding_tiles(pool, table, starts) if decodes else prefill_tiles(pool, bounds, starts, size)
                )
                tiles[pool] = upload(work, device), upload(parts, device)
            elif decodes and isinstance(pool, AttentionPool):
                gathers[pool] = list(_gathers(pool, spans))
        tokens, positions, owners = upload(columns, device)
        return cls(decodes, tokens, positions, owners, upload(bounds, device), tables, tiles, gathers)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self.tokens, self.positions, self.owners, self.bounds, *self.tables.values())
        yield from chain.from_iterable(self.tiles.values())


def _gathers(pool: AttentionPool, spans: Sequence[TokenSpan]) -> Iterator[Gather]:
    """The longest first, so that one long sample does not pad all the others."""
    firsts = np.array([pool.first_visible(span.start) for span in spans])
    visible = [span.context.pages[pool][first:] for span, first in zip(spans, firsts, strict=True)]
    most_pages = GATHERED_VALUES[pool.device.type] // math.prod(pool.tensors[0].shape[1:])
    left = np.argsort([-len(pages) for pages in visible], kind="stable")
    while len(left):
        width = len(visible[left[0]])
        rows, left = np.split(left, [max(most_pages // width, 1)])
        table = np.array([visible[row] + [NO_PAGE] * (width - len(visible[row])) for row in rows])
        yield Gather(*(upload(each, pool.device) for each in (rows, table, firsts[rows] * pool.page_tokens)))


def padded_size(tokens: int) -> int:
    """Powers of two up to 128, and then two to four sizes for each doubling."""
    power = max(1 << (tokens - 1).bit_length(), SMALLEST_SIZE)
    step = power if power <= 128 else min(max(power // 8, 64), 256)
    return -(-tokens // step) * step


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Without waiting for the device."""
    host = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    host.numpy()[...] = array
    return host.to(device, non_blocking=True)

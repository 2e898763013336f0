"""Divide attention among the kernel's programs.

A tile is a few adjacent tokens against a stretch of one span's pages, which it reads once for all their heads. It is
six numbers: the first token, how many tokens, the span, the first page, the end of the pages, and which part of those
tokens' results it gives. Each function returns tiles [tiles, 6], and how many parts each token has.
"""

from bisect import bisect_left
from itertools import groupby

import numpy as np

from rlft.engines.embedded.paged.pool import AttentionPool, Heads
from rlft.hardware import processors

TILES_PER_PROCESSOR, PROGRAMS_PER_PROCESSOR = 2, 12  # at most; a tile has a program for each key head
DECODING_QUERIES, PREFILL_QUERIES = 64, 128
OPEN_END = 2**20  # a tile never reads past its last token


def tile_queries(heads: Heads, decodes: bool) -> int:
    """How many pairs of a token and a head a program holds. Their sums must fit into its registers."""
    most = 16 if heads.dtype.itemsize == 4 or heads.size > 256 else 64 if heads.size > 128 else PREFILL_QUERIES
    return max(min(DECODING_QUERIES, most) if decodes else most, 1 << (heads.queries // heads.keys - 1).bit_length())


def most_parts(tokens: int, decodes: bool) -> int:
    return (16 if tokens <= 256 else 4) if decodes else 1


def prefill_tiles(
    pool: AttentionPool, bounds: np.ndarray, starts: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    step = _tile_tokens(pool.heads, decodes=False)
    tiles = [
        (token, min(step, end - token), span, pool.first_visible(start + token - first), OPEN_END, 0)
        for span, (first, end, start) in enumerate(np.stack([bounds[:-1], bounds[1:], starts], 1).tolist())
        for token in range(first, end, step)
    ]
    return np.array(tiles[::-1]), np.arange(size) < bounds[-1]  # the long ones first


def decoding_tiles(pool: AttentionPool, table: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tiles of similar length, which serve for several steps. How many there are depends only on the table's size."""
    size, rows, limit = len(table), np.arange(len(positions)), most_parts(len(table), decodes=True)
    ends = positions // pool.page_tokens + 1
    begins = np.array([pool.first_visible(position) for position in positions.tolist()])
    found = [] if pool.window else _shared_stretches(pool.heads, table[rows, : ends.max()])
    shared = np.array(found, int).reshape(-1, 3)
    for first, count, pages in shared.tolist():
        begins[first : first + count] = pages
    room = min(max(_wanted_tiles(pool), size * 3 // 2), size * limit)
    stretches = np.concatenate([shared[:, 2], ends - begins])
    length = bisect_left(range(stretches.max()), True, lo=1, key=lambda pages: (-(-stretches // pages)).sum() <= room)

    parts = np.zeros(size, int)
    shared_parts = np.minimum(-(-shared[:, 2] // length), limit * 3 // 4)
    for (first, count, _), each in zip(shared.tolist(), shared_parts.tolist(), strict=True):
        parts[first : first + count] = each
    own_parts = np.minimum(-(-(ends - begins) // length), limit - parts[rows])
    together = _split(shared[:, 0], shared[:, 1], 0 * shared_parts, shared[:, 2], shared_parts, 0 * shared_parts)
    own = _split(rows, np.ones_like(rows), begins, ends, own_parts, parts[rows])
    parts[rows] += own_parts

    tiles = np.concatenate([together, own])
    order = np.argsort(tiles[:, 3] - tiles[:, 4], kind="stable")  # the long ones first
    tiles[len(together) + own_parts.cumsum() - 1, 4] = OPEN_END
    padded = np.zeros((room, 6), int)
    padded[: len(tiles)] = tiles[order]
    return padded, parts


def _wanted_tiles(pool: AttentionPool) -> int:
    return int(min(TILES_PER_PROCESSOR, PROGRAMS_PER_PROCESSOR / pool.heads.keys) * processors(pool.device))


def _tile_tokens(heads: Heads, decodes: bool) -> int:
    return tile_queries(heads, decodes) // (heads.queries // heads.keys)


def _shared_stretches(heads: Heads, table: np.ndarray) -> list[tuple[int, int, int]]:
    """Runs of two or more rows that start with the same pages: the first row, how many rows, and how many pages."""
    common = np.pad((table[1:] == table[:-1]).cumprod(1).sum(1), 1)
    pages = np.maximum(common[:-1], common[1:])  # with the neighbour that has more in common
    last_pages = np.where(pages > 0, table[np.arange(len(table)), pages - 1], 0).tolist()
    stretches, step = [], _tile_tokens(heads, decodes=True)
    for last_page, run in groupby(range(len(table)), key=last_pages.__getitem__):
        rows = list(run) if last_page else []
        stretches += [(row, min(step, rows[-1] + 1 - row), pages[row]) for row in rows[::step]]
    return [stretch for stretch in stretches if stretch[1] > 1]


def _split(
    rows: np.ndarray, counts: np.ndarray, begins: np.ndarray, ends: np.ndarray, parts: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """Cut each stretch of pages into its number of `parts`, which follow the `before` that its rows already have."""
    of = np.repeat(np.arange(len(rows)), parts)
    part = np.arange(len(of)) - (parts.cumsum() - parts)[of]
    first, end = (begins[of] + (ends - begins)[of] * edge // parts[of] for edge in (part, part + 1))
    return np.stack([rows[of], counts[of], rows[of], first, end, before[of] + part], 1)

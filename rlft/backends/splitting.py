"""Split rows over ranks and passes. Their weights are fixed beforehand, so no split changes the gradient."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import TypeVar

from rlft.model.packing import Tokens

R = TypeVar("R", bound=Tokens)


def _costs(rows: Sequence[Tokens], packed: bool) -> Iterator[int]:
    previous = None
    for row in rows:
        yield len(row.token_ids) if packed and row.prompt_ids == previous else len(row)
        previous = row.prompt_ids


def pass_tokens(rows: Sequence[Tokens], packed: bool) -> int:
    """Tokens that the model reads in one pass over `rows`."""
    return sum(_costs(rows, packed)) if packed else len(rows) * max(map(len, rows))


def rank_share(rows: Sequence[R], packed: bool, rank: int, ranks: int) -> list[R]:
    """A run of adjacent rows with an equal share of the tokens, so that few groups are cut."""
    costs = list(_costs(rows, packed))
    middles = (end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True))
    total = sum(costs)
    return [row for row, middle in zip(rows, middles, strict=True) if int(middle * ranks / total) == rank]


def split_into_passes(rows: Sequence[R], packed: bool, max_tokens: int, max_rows: int | None) -> list[list[R]]:
    """A row that is over `max_tokens` by itself gets a pass of its own."""
    max_rows = max_rows or len(rows)
    if not packed:
        return list(_cut(sorted(rows, key=len, reverse=True), packed, max_tokens, max_rows))
    groups = (list(group) for _, group in groupby(rows, lambda row: row.prompt_ids))
    pieces = [
        (pass_tokens(piece, packed), piece) for group in groups for piece in _cut(group, packed, max_tokens, max_rows)
    ]
    # Largest first, each into the emptiest pass. Groups stay whole, because cutting one computes its prompt again.
    fewest = min(len(pieces), math.ceil(sum(tokens for tokens, _ in pieces) / max(max_tokens, 1)))
    passes: list[list[R]] = [[] for _ in range(fewest)]
    room = [max_tokens] * fewest
    for tokens, piece in sorted(pieces, key=lambda entry: -entry[0]):
        fitting = (i for i, taken in enumerate(passes) if tokens <= room[i] and len(taken) + len(piece) <= max_rows)
        if (index := max(fitting, key=room.__getitem__, default=len(passes))) == len(passes):
            passes.append([])
            room.append(max_tokens)
        passes[index] += piece
        room[index] -= tokens
    return [part for part in passes if part]


def _cut(rows: Sequence[R], packed: bool, max_tokens: int, max_rows: int) -> Iterator[list[R]]:
    """`rows` share a prompt if packed, and are longest first if not."""
    piece: list[R] = []
    tokens = 0
    for row in rows:
        if piece:
            tokens += len(row.token_ids) if packed else len(piece[0])
            if tokens <= max_tokens and len(piece) < max_rows:
                piece.append(row)
                continue
            yield piece
        piece, tokens = [row], len(row)
    if piece:
        yield piece

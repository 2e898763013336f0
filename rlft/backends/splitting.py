"""Split samples over ranks and micro-batches. Their weights are fixed beforehand, so no split changes the gradient."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from rlft.data.sample import Sample


def _costs(samples: Sequence[Sample], packed: bool) -> Iterator[int]:
    previous = None
    for sample in samples:
        yield sample.length if packed and sample.prefix == previous else len(sample)
        previous = sample.prefix


def tokens_in(samples: Sequence[Sample], packed: bool) -> int:
    """That the model reads in one micro-batch."""
    return sum(_costs(samples, packed)) if packed else len(samples) * max(map(len, samples), default=0)


def rank_shares(samples: Sequence[Sample], packed: bool, ranks: int) -> list[list[Sample]]:
    """Runs of adjacent samples with equal shares of the tokens, so that few groups are cut."""
    costs, shares = list(_costs(samples, packed)), [list[Sample]() for _ in range(ranks)]
    start, total = 0, sum(costs)
    for sample, cost in zip(samples, costs, strict=True):
        shares[int((start + cost / 2) * ranks / total)].append(sample)
        start += cost
    return shares


def micro_batches(samples: Sequence[Sample], packed: bool, max_tokens: int, most: int | None) -> list[list[Sample]]:
    """Each has at `most` that many samples. One that is over `max_tokens` by itself is alone."""
    most = most or len(samples)
    if not packed:
        return list(_cut(sorted(samples, key=len, reverse=True), packed, max_tokens, most))
    groups = (list(group) for _, group in groupby(samples, lambda sample: sample.prefix))
    pieces = [(tokens_in(piece, packed), piece) for group in groups for piece in _cut(group, packed, max_tokens, most)]
    # Largest first, each into the emptiest. Groups stay whole, because cutting one computes its prefix again.
    fewest = min(len(pieces), math.ceil(sum(tokens for tokens, _ in pieces) / max(max_tokens, 1)))
    batches, room = [list[Sample]() for _ in range(fewest)], [max_tokens] * fewest
    for tokens, piece in sorted(pieces, key=lambda entry: -entry[0]):
        fitting = (i for i, taken in enumerate(batches) if tokens <= room[i] and len(taken) + len(piece) <= most)
        if (index := max(fitting, key=room.__getitem__, default=len(batches))) == len(batches):
            batches.append([])
            room.append(max_tokens)
        batches[index] += piece
        room[index] -= tokens
    return [batch for batch in batches if batch]


def _cut(samples: Sequence[Sample], packed: bool, max_tokens: int, most: int) -> Iterator[list[Sample]]:
    """`samples` share a prefix if packed, and are longest first if not."""
    piece: list[Sample] = []
    tokens = 0
    for sample in samples:
        if piece:
            tokens += sample.length if packed else len(piece[0])
            if tokens <= max_tokens and len(piece) < most:
                piece.append(sample)
                continue
            yield piece
        piece, tokens = [sample], len(sample)
    if piece:
        yield piece

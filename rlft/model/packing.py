"""Lay sequences out as the tensors of one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class Tokens:
    """A prompt and its completion."""

    prompt_ids: tuple[int, ...]
    token_ids: Tensor  # [n]
    loss_mask: Tensor  # [n], False for tokens that are read but not scored

    def __len__(self) -> int:
        """Tokens that the model reads: the last one is only predicted."""
        return len(self.prompt_ids) + len(self.token_ids) - 1


class Span(NamedTuple):
    """A run of packed tokens. Each sees the `shared` tokens at `shared_start`, and then the run up to itself."""

    start: int
    length: int
    shared_start: int
    shared: int


@dataclass(eq=False)
class Segments:
    """Who attends to whom in a packed pass. The layers share what is derived from it."""

    spans: list[Span]
    device: torch.device
    masks: dict[tuple, Tensor] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> list[int]:
        return [span.length for span in self.spans]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [span.shared + span.length for span in self.spans]

    @cached_property
    def key_index(self) -> Tensor:
        """[sum(key_lengths)], the packed position of each segment's keys in turn."""
        runs = (run for span in self.spans for run in (span[2:], span[:2]))
        return to_device(torch.cat([torch.arange(start, start + length) for start, length in runs]), self.device)

    @cached_property
    def bounds(self) -> list[Tensor]:
        """Where the segments' queries, and their keys in `key_index`, start and end: [segments + 1] each."""
        sums = ([0, *accumulate(lengths)] for lengths in (self.lengths, self.key_lengths))
        return [to_device(torch.tensor(each, dtype=torch.int32), self.device) for each in sums]


@dataclass
class Pass:
    input_ids: Tensor  # [1, tokens] packed, or [rows, width] padded
    position_ids: Tensor | None
    segments: Segments | None
    scored: Tensor  # [N], the flat positions whose hidden state predicts a target
    targets: Tensor  # [N]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU's queue, which a copy from pageable memory does."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pack(rows: Sequence[Tokens], device: torch.device, multiple: int = 1, switch: int | None = None) -> Pass:
    """Adjacent rows share their prompt, and the only padding rounds the whole up to a `multiple`.

    A row that is longer than `switch` shares nothing with one that is not.
    A prompt's last token opens each of its rows, so that a row's positions predict exactly its completion.
    """
    ids, positions, scored, spans = [], [], [], []
    size = 0
    for (prompt_ids, _), group in groupby(rows, lambda row: (row.prompt_ids, len(row) > (switch or 0))):
        prompt, shared_start, shared = np.array(prompt_ids), size, len(prompt_ids) - 1
        if shared:
            ids.append(prompt[:-1])
            positions.append(np.arange(shared))
            spans.append(Span(size, shared, 0, 0))
            size += shared
        for row in group:
            own = np.arange(len(row.token_ids))
            ids += [prompt[-1:], row.token_ids.numpy()[:-1]]
            positions.append(own + shared)
            scored.append(own[row.loss_mask.numpy()] + size)
            spans.append(Span(size, len(own), shared_start, shared))
            size += len(own)
    if spare := -size % multiple:
        ids.append(np.full(spare, prompt[-1]))
        positions.append(np.zeros(spare, dtype=np.int64))
        spans.append(Span(size, spare, 0, 0))

    def joined(parts: list[np.ndarray]) -> Tensor:
        return to_device(torch.from_numpy(np.concatenate(parts)), device)

    segments = Segments(spans, device)
    return Pass(joined(ids)[None], joined(positions)[None], segments, joined(scored), _targets(rows, device))


def pad(rows: Sequence[Tokens], device: torch.device) -> Pass:
    """One row per line, padded on the right: no causal layer of any kind can see the padding."""
    width = max(map(len, rows))
    input_ids = torch.zeros(len(rows), width, dtype=torch.long)
    scored = []
    for line, row in enumerate(rows):
        input_ids[line, : len(row)] = torch.cat([torch.tensor(row.prompt_ids), row.token_ids[:-1]])
        scored.append(row.loss_mask.nonzero()[:, 0] + line * width + len(row.prompt_ids) - 1)
    return Pass(to_device(input_ids, device), None, None, to_device(torch.cat(scored), device), _targets(rows, device))


def _targets(rows: Sequence[Tokens], device: torch.device) -> Tensor:
    token_ids, loss_mask = torch.cat([row.token_ids for row in rows]), torch.cat([row.loss_mask for row in rows])
    return to_device(token_ids[loss_mask], device)

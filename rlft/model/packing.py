"""Lay sequences out as the tensors of one micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlft.data.sample import Sample


class Span(NamedTuple):
    """A run of packed tokens. Each sees the `shared` tokens at `shared_start`, and then the run up to itself."""

    start: int
    length: int
    shared_start: int
    shared: int


class ScoreRule(NamedTuple):
    """How products of queries and keys become weights. `families.Attention` explains each field."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether torch's own kernels can compute it."""
        return self.softcap is None and self.sinks is None


class TokenHistory(NamedTuple):
    """What a causal convolution reads in a packed micro-batch."""

    sources: Tensor  # [taps, tokens]: the token under each tap, or -1. The last tap reads the token itself.
    jumps: Tensor  # [3, N]: the tap, the reader and the source, wherever other samples lie between those two


@dataclass(eq=False)
class Segments:
    """Who attends to whom in a packed micro-batch. The layers share what is derived from it."""

    spans: list[Span]
    device: torch.device
    masks: dict[tuple, Tensor] = field(default_factory=dict)
    histories: dict[int, TokenHistory] = field(default_factory=dict)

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

    def history(self, taps: int) -> TokenHistory:
        if taps not in self.histories:
            start, _, shared_start, shared = np.repeat(self.spans, self.lengths, 0).T
            adjacent = np.arange(len(start)) + np.arange(1 - taps, 1)[:, None]
            position = adjacent - start + shared
            sources = np.where(position >= shared, adjacent, np.where(position >= 0, shared_start + position, -1))
            jumps = np.nonzero((sources >= 0) & (sources != adjacent))
            tables = sources.astype(np.int32), np.stack([*jumps, sources[jumps]])
            self.histories[taps] = TokenHistory(*(joined([table], self.device) for table in tables))
        return self.histories[taps]


@dataclass
class ModelInputs:
    input_ids: Tensor  # [1, tokens] packed, or [rows, width] padded
    position_ids: Tensor | None
    segments: Segments | None
    scored: Tensor  # [N], the flat positions whose hidden state predicts a target
    targets: Tensor  # [N]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU's queue, which a copy from pageable memory does."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def joined(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.concatenate(parts)), device)


def pack(samples: Sequence[Sample], device: torch.device, multiple: int = 1, switch: int | None = None) -> ModelInputs:
    """Adjacent samples share their prefix, and the only padding rounds the whole up to a `multiple`.

    A sample that is longer than `switch` shares nothing with one that is not.
    A prefix's last token opens each of its samples, so that a sample's positions predict exactly its completion.
    """
    ids, positions, scored, spans = [], [], [], []
    size = 0
    for (prefix, _), group in groupby(samples, lambda sample: (sample.prefix, len(sample) > (switch or 0))):
        prompt, shared_start, shared = np.array(prefix.token_ids), size, prefix.length - 1
        if shared:
            ids.append(prompt[:-1])
            positions.append(np.arange(shared))
            spans.append(Span(size, shared, 0, 0))
            size += shared
        for sample in group:
            own = np.arange(sample.length)
            ids += [prompt[-1:], sample.token_ids[:-1]]
            positions.append(own + shared)
            scored.append(own[sample.loss_mask] + size)
            spans.append(Span(size, len(own), shared_start, shared))
            size += len(own)
    if spare := -size % multiple:
        ids.append(np.full(spare, prompt[-1]))
        positions.append(np.zeros(spare, dtype=np.int64))
        spans.append(Span(size, spare, 0, 0))

    inputs = joined(ids, device)[None], joined(positions, device)[None], Segments(spans, device)
    return ModelInputs(*inputs, joined(scored, device), _targets(samples, device))


def pad(samples: Sequence[Sample], device: torch.device) -> ModelInputs:
    """One sample per line, padded on the right: no causal layer of any kind can see the padding."""
    width = max(map(len, samples))
    input_ids, scored = np.zeros((len(samples), width), np.int64), []
    for line, sample in enumerate(samples):
        input_ids[line, : len(sample)] = np.concatenate([sample.prefix.token_ids, sample.token_ids[:-1]])
        scored.append(sample.loss_mask.nonzero()[0] + line * width + sample.prefix.length - 1)
    return ModelInputs(joined([input_ids], device), None, None, joined(scored, device), _targets(samples, device))


def _targets(samples: Sequence[Sample], device: torch.device) -> Tensor:
    return joined([sample.token_ids[sample.loss_mask] for sample in samples], device)

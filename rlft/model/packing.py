"""Lay sequences out as the tensors of one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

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


@dataclass
class Segments:
    """Who attends to whom in a packed pass. A segment's queries are the last of its keys."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_starts: Tensor  # [segments + 1]
    key_starts: Tensor  # [segments + 1]
    key_index: Tensor  # [sum(key_lengths)], the packed position of each key
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # per window, shared by the layers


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


def pack(rows: Sequence[Tokens], device: torch.device) -> Pass:
    """No padding, and adjacent rows share their prompt.

    A prompt's last token opens each of its rows, so that a row's positions predict exactly its completion.
    """
    ids, positions, keys, scored = [], [], [], []
    size = 0
    for prompt_ids, group in groupby(rows, lambda row: row.prompt_ids):
        prompt, shared = torch.tensor(prompt_ids), len(prompt_ids) - 1
        shared_keys = torch.arange(size, size + shared)
        size += shared
        if shared:
            ids.append(prompt[:-1])
            positions.append(torch.arange(shared))
            keys.append(shared_keys)
        for row in group:
            own = torch.arange(len(row.token_ids))
            ids.append(torch.cat([prompt[-1:], row.token_ids[:-1]]))
            positions.append(own + shared)
            keys.append(torch.cat([shared_keys, own + size]))
            scored.append(own[row.loss_mask] + size)
            size += len(own)

    def joined(parts: list[Tensor]) -> Tensor:
        return to_device(torch.cat(parts), device)

    def starts(lengths: list[int]) -> Tensor:
        return to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)

    query_lengths, key_lengths = [len(part) for part in ids], [len(part) for part in keys]
    segments = Segments(query_lengths, key_lengths, starts(query_lengths), starts(key_lengths), joined(keys))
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
    return to_device(torch.cat([row.token_ids[row.loss_mask] for row in rows]), device)

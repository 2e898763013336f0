"""One completion, with everything that an update needs to know about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rlft.model.packing import Tokens, to_device


@dataclass(eq=False)
class Row(Tokens):
    """The per-token tensors are on the CPU and hold one value for each token that `loss_mask` keeps."""

    advantage: float = 0.0
    rollout_logprobs: Tensor | None = None  # None for a reply from the dataset
    old_logprobs: Tensor | None = None  # None while the weights that sampled the row are still the policy's
    ref_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    entropy_mask: Tensor | None = None
    weight: float = 0.0  # the row's normaliser in its optimizer step
    teacher_prompt_ids: Tensor | None = None  # what the teacher reads in place of `prompt_ids`

    @cached_property
    def loss_tokens(self) -> int:
        return int(self.loss_mask.sum())

    def for_teacher(self) -> "Row":
        own = self.teacher_prompt_ids
        return self if own is None else Row(tuple(own.tolist()), self.token_ids, self.loss_mask)


def joined(rows: Sequence[Row], name: str, device: torch.device) -> Tensor | None:
    """One per-token field of all `rows`, which either all have it or all lack it."""
    parts = [getattr(row, name) for row in rows]
    return None if parts[0] is None else to_device(torch.cat(parts), device)

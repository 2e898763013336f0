"""LongRoPE has short factors for a context up to its switch, and long ones beyond.

A token is sampled with the factors that its own context calls for, so it must be scored with them too. transformers
would give a whole micro-batch the factors of its longest sample.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlft.data.sample import Sample
from rlft.model.layers import rotary_embeddings
from rlft.model.overrides import Override
from rlft.model.packing import ModelInputs, joined


def crosses(sample: Sample, switch: int | None) -> bool:
    """Whether the completion begins with the short factors and ends with the long ones."""
    return switch is not None and sample.prefix.length <= switch < len(sample)


class LongRope:
    """Gives each token its own factors. A sample that crosses the switch is read twice, once with each set."""

    def __init__(self, switch: int) -> None:
        self.switch = switch
        self._is_long: Tensor | None = None  # for each token of the last micro-batch, if it has both kinds

    def overrides(self, model: nn.Module) -> Iterator[Override]:
        for module in rotary_embeddings(model):
            yield module, "forward", partial(self._embed, module.forward)

    def lay_out(self, samples: Sequence[Sample], layout: Callable[[Sequence[Sample]], ModelInputs]) -> ModelInputs:
        """`layout` must not let samples on either side of the switch share a prompt."""
        short, long, scored_late = [], [], []
        for sample in samples:
            late = np.arange(sample.length) + sample.prefix.length > self.switch
            scored_late.append(late[sample.loss_mask])
            if not late[0]:
                short.append(Sample.of(sample.prefix, sample.token_ids[~late], sample.loss_mask[~late]))
            if late[-1]:
                long.append(Sample.of(sample.prefix, sample.token_ids, sample.loss_mask & late))
        batch = layout(short + long)
        self._is_long = self._long_tokens(batch, len(short)) if short and long else None
        order = joined([np.concatenate(scored_late).argsort(kind="stable").argsort()], batch.scored.device)  # as given
        return replace(batch, scored=batch.scored[order], targets=batch.targets[order])

    def _long_tokens(self, batch: ModelInputs, short_rows: int) -> Tensor:
        if batch.segments:
            span = next(span for span in batch.segments.spans if span.shared + span.length > self.switch)
            first = span.shared_start if span.shared else span.start
        else:
            first = short_rows * batch.input_ids.shape[1]
        return torch.arange(batch.input_ids.numel(), device=batch.input_ids.device).view_as(batch.input_ids) >= first

    def _embed(self, stock: Callable, hidden: Tensor, position_ids: Tensor, *more: Any, **options: Any) -> Any:
        """Cosines and sines. The stock module chooses its factors by the largest position that it is given."""
        by_longest = stock(hidden, position_ids, *more, **options)
        if self._is_long is None:
            return by_longest
        short = stock(hidden, position_ids.clamp(max=self.switch - 1), *more, **options)
        return tuple(torch.where(self._is_long[..., None], *pair) for pair in zip(by_longest, short, strict=True))

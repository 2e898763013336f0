"""Decoders for models whose state the paged cache cannot hold. They call the model's own forward."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.generation import Generation, Progress
from rlft.engines.embedded.sampler import sample
from rlft.model.layers import rope_switch


class CachedDecoder:
    """A left-padded batch on the model's own cache. Finished samples leave it, but none can join it."""

    def __init__(self, forward: Forward, budget: int) -> None:
        self.forward, self.budget, self.rope_switch = forward, budget, rope_switch(forward.config)
        self.batch: list[Generation] = []
        self.cache: Any = None

    def advance(self, unfinished: Sequence[Generation]) -> Progress:
        if going := [row for row, each in enumerate(self.batch) if not each.finish_reason]:
            if len(going) < len(self.batch):
                self.batch = [self.batch[row] for row in going]
                self._select(going)
            return _sample(self.batch, self._go_on())
        waiting = sorted(unfinished, key=lambda each: len(each.token_ids))  # less padding
        count = bisect_right(range(1, len(waiting) + 1), self.budget, lo=1, key=lambda n: self._memory(waiting[:n]))
        self.batch = waiting[:count]
        return _sample(self.batch, self._start())

    def _memory(self, batch: Sequence[Generation]) -> int:
        forward, lengths = self.forward, {len(each.token_ids) for each in batch}
        length = max(lengths) + max(each.limit - len(each.token_ids) for each in batch)
        prompts = len({each if each.logprobs else each.request.prefix for each in batch})
        prefill = forward.pass_bytes(prompts, max(lengths), in_pieces=True)
        if length > (self.rope_switch or length):
            if len(lengths) > 1:
                return sys.maxsize  # the longest sample sets the frequencies of all, so they must be equally long
            prefill = forward.pass_bytes(len(batch), length)
        # Half as much again for the copies that a growing cache and repeated heads make.
        return prefill + len(batch) * (length * forward.cache_bytes * 3 // 2 + forward.logit_bytes)

    def _start(self) -> Tensor:
        """Read each distinct prompt once."""
        index: dict[tuple[int, ...], int] = {}
        rows = [index.setdefault(tuple(each.token_ids), len(index)) for each in self.batch]
        prompts, self.cache = [torch.tensor(prompt) for prompt in index], None
        self.ids, self.mask = (
            pad_sequence(each, batch_first=True, padding_side="left").to(self.forward.device)
            for each in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        logits = self._read(0)
        self._select(rows)
        return logits[rows]

    def _go_on(self) -> Tensor:
        tokens = torch.tensor([each.token_ids[-1:] for each in self.batch], device=self.forward.device)
        self.ids, self.mask = torch.cat([self.ids, tokens], 1), pad(self.mask, (0, 1), value=1)
        if self.ids.shape[1] - 1 == self.rope_switch:
            self.cache = None  # its keys were rotated with the old frequencies
        return self._read(0 if self.cache is None else self.ids.shape[1] - 1)

    def _select(self, rows: list[int]) -> None:
        self.cache.reorder_cache(torch.tensor(rows, device=self.forward.device))
        self.ids, self.mask = self.ids[rows], self.mask[rows]

    def _read(self, start: int) -> Tensor:
        """Add the ids from `start` on to the cache, and return the logits after the last."""
        length, positions = self.ids.shape[1], (self.mask.cumsum(1) - 1).clamp(min=0)
        size = self.forward.piece_length(length)
        for piece in (slice(first, first + size) for first in range(start, length, size)):
            # Purely recurrent models mask their input, not their past.
            mask = self.mask[:, piece] if self.forward.is_recurrent else self.mask[:, : piece.stop]
            inputs = {"attention_mask": mask, "position_ids": positions[:, piece], self.forward.cache_name: self.cache}
            output = self.forward(self.ids[:, piece], use_cache=True, **inputs)
            self.cache = output[self.forward.cache_name]
        return output.logits[:, -1]


class PlainDecoder:
    """No cache and no padding: every token reads its whole sample again. The reference, and the last resort."""

    def __init__(self, forward: Forward, budget: int) -> None:
        self.forward = forward

    def advance(self, unfinished: Sequence[Generation]) -> Progress:
        return _sample(unfinished[:1], self.forward.plain(unfinished[0].token_ids, last=1))


def _sample(batch: Sequence[Generation], logits: Tensor) -> Progress:
    uniforms = torch.from_numpy(np.concatenate([each.uniforms(len(each.token_ids), 1) for each in batch]))
    tokens, logprobs = sample(logits, uniforms.to(logits.device), batch[0].sampling)
    return list(zip(batch, tokens[:, None].tolist(), logprobs[:, None].tolist(), strict=True))

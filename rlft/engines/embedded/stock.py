"""Decoders that call the model's own forward, and so serve any causal LM."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlft.engines.embedded.batching import DecodeBatch, Decoding
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.sampler import sample
from rlft.model.layers import rope_switch


class CachedDecoder:
    """A left-padded prefill of the distinct prompts, then a token per call on the model's own cache."""

    shortest_segment = sys.maxsize  # reading long rows in one pass would take more memory than it frees

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def memory(self, batch: DecodeBatch) -> int:
        forward, length = self.forward, batch.longest_prompt + batch.sampling.max_tokens
        prefill = forward.pass_bytes(len(batch.prompts), batch.longest_prompt, in_pieces=True)
        if length > (rope_switch(forward.config) or length):
            if len(set(map(len, batch.prompts))) > 1:
                return sys.maxsize  # the longest row sets the frequencies of all, so rows must be equally long
            prefill = forward.pass_bytes(batch.rows, length)
        # Half as much again for the copies that a growing cache and repeated heads make.
        return prefill + batch.rows * (length * forward.cache_bytes * 3 // 2 + forward.logit_bytes)

    def start(self, batch: DecodeBatch) -> Decoding:
        return _CachedDecoding(self.forward, batch)


class _CachedDecoding:
    def __init__(self, forward: Forward, batch: DecodeBatch) -> None:
        self.forward, self.sampling = forward, batch.sampling
        self.cache: Any = None
        self.rope_switch = rope_switch(forward.config)
        prompts = [torch.tensor(prompt) for prompt in batch.prompts]
        self.ids, self.mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(forward.device)
            for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        self.logits = self._read(0)
        self._select(torch.tensor(batch.prompt_of_row, device=forward.device))
        self.uniforms = batch.uniforms(forward.device)

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        if position:
            if self.ids.shape[1] - 1 == self.rope_switch:
                self.cache = None  # its keys were rotated with the old frequencies
            self.logits = self._read(0 if self.cache is None else self.ids.shape[1] - 1)
        tokens, logprobs = sample(self.logits, self.uniforms[:, position], self.sampling)
        self.ids, self.mask = torch.cat([self.ids, tokens[:, None]], 1), pad(self.mask, (0, 1), value=1)
        return tokens[:, None], logprobs[:, None]

    def keep(self, rows: Tensor) -> None:
        rows = rows.to(self.forward.device)
        self._select(rows)
        self.uniforms = self.uniforms[rows]

    def _select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.ids, self.mask, self.logits = self.ids[rows], self.mask[rows], self.logits[rows]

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
    """No cache and no padding: every token reads its whole row again. The reference, and the last resort."""

    shortest_segment = sys.maxsize  # it reserves nothing

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def memory(self, batch: DecodeBatch) -> int:
        length = batch.longest_prompt + batch.sampling.max_tokens
        return self.forward.pass_bytes(1, length) + batch.rows * self.forward.logit_bytes

    def start(self, batch: DecodeBatch) -> Decoding:
        return _PlainDecoding(self.forward, batch)


class _PlainDecoding:
    def __init__(self, forward: Forward, batch: DecodeBatch) -> None:
        self.forward, self.sampling = forward, batch.sampling
        self.rows = [list(batch.prompts[prompt]) for prompt in batch.prompt_of_row]
        self.uniforms = batch.uniforms(forward.device)

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        logits = torch.cat([self.forward.plain(row, last=1) for row in self.rows])
        tokens, logprobs = sample(logits, self.uniforms[:, position], self.sampling)
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.append(token)
        return tokens[:, None], logprobs[:, None]

    def keep(self, rows: Tensor) -> None:
        self.rows, self.uniforms = [self.rows[row] for row in rows], self.uniforms[rows]

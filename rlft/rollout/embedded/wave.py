"""The sampling loop that every decoder shares: requests go in waves, and finished rows leave their wave."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlft.errors import RunError
from rlft.rollout.embedded.forward import OUT_OF_MEMORY
from rlft.rollout.embedded.sampler import draw_uniforms
from rlft.rollout.engine import Completion, Request, Sampling
from rlft.rollout.stop_words import stop_word_end

MAX_ROWS = 512
UNFINISHED = 2**62  # the end of a row that has not stopped


@dataclass(frozen=True)
class Wave:
    """Requests that are decoded together, one row each."""

    prompts: list[tuple[int, ...]]  # each distinct prompt once
    prompt_of_row: list[int]
    seeds: list[int]
    sampling: Sampling

    @classmethod
    def of(cls, requests: Sequence[Request], sampling: Sampling) -> "Wave":
        index: dict[tuple[int, ...], int] = {}
        prompt_of_row = [index.setdefault(request.prompt_ids, len(index)) for request in requests]
        return cls(list(index), prompt_of_row, [request.seed for request in requests], sampling)

    @property
    def rows(self) -> int:
        return len(self.seeds)

    @property
    def longest_prompt(self) -> int:
        return max(map(len, self.prompts))

    def uniforms(self, device: torch.device) -> Tensor:
        return draw_uniforms(self.seeds, self.sampling.max_tokens).to(device)


class Batch(Protocol):
    """The unfinished rows of one wave."""

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        """One or more further tokens and their log-probs, both [rows, n], for rows that have `position` so far."""

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, numbered as in the last `advance`."""


class Decoder(Protocol):
    """One way to run the model. It lives for one `generate` call."""

    def memory(self, wave: Wave) -> int:
        """The most bytes that this wave should need."""

    def start(self, wave: Wave) -> Batch:
        """Read the wave's prompts."""


def generate(
    decoder: Decoder, requests: Sequence[Request], sampling: Sampling, tokenizer: PreTrainedTokenizerBase, budget: int
) -> list[Completion]:
    """Sample every request, in waves that each fit into `budget` bytes. A wave that does not after all is halved."""
    waiting = sorted(range(len(requests)), key=lambda i: len(requests[i].prompt_ids))  # less padding
    completions: dict[int, Completion] = {}
    while len(completions) < len(requests):
        chosen = waiting[len(completions) : len(completions) + MAX_ROWS]
        wave = _largest_wave(decoder, [requests[i] for i in chosen], sampling, budget)
        try:
            completions.update(zip(chosen, _decode(decoder.start(wave), wave, tokenizer), strict=False))
        except torch.OutOfMemoryError as error:
            if wave.rows == 1:
                raise RunError(OUT_OF_MEMORY) from error
            budget = decoder.memory(wave) // 2
    return [completions[i] for i in range(len(requests))]


def _largest_wave(decoder: Decoder, requests: list[Request], sampling: Sampling, budget: int) -> Wave:
    """The leading requests that fit, and at least one."""
    counts = range(1, len(requests) + 1)
    count = bisect_right(counts, budget, lo=1, key=lambda n: decoder.memory(Wave.of(requests[:n], sampling)))
    return Wave.of(requests[:count], sampling)


def _decode(batch: Batch, wave: Wave, tokenizer: PreTrainedTokenizerBase) -> list[Completion]:
    sampling = wave.sampling
    tokens = np.zeros((wave.rows, sampling.max_tokens), dtype=np.int64)
    logprobs = np.zeros(tokens.shape, dtype=np.float32)
    stop_ids = np.array(sampling.stop_token_ids, dtype=np.int64)
    ends = np.full(wave.rows, UNFINISHED)  # how many tokens each stopped row keeps
    rows, position = np.arange(wave.rows), 0
    while len(rows) and position < sampling.max_tokens:
        new_tokens, new_logprobs = (tensor.cpu().numpy() for tensor in batch.advance(position))
        start, position = position, position + new_tokens.shape[1]
        tokens[rows, start:position], logprobs[rows, start:position] = new_tokens, new_logprobs
        is_stop = np.isin(new_tokens, stop_ids)
        ends[rows] = np.where(is_stop.any(1), start + is_stop.argmax(1) + 1, UNFINISHED)
        for row in rows if sampling.stop_words else ():
            sampled = tokens[row, : min(position, ends[row])].tolist()
            ends[row] = stop_word_end(tokenizer, sampling.stop_words, sampled, checked=start) or ends[row]
        (going,) = np.nonzero(ends[rows] == UNFINISHED)
        if 0 < len(going) < len(rows):
            batch.keep(torch.from_numpy(going))
        rows = rows[going]
    if np.isnan(logprobs).any():
        raise RunError("The model's logits are not finite. Lower --learning_rate, or use --torch_dtype bfloat16.")
    return [
        Completion(tokens[row, :end].tolist(), logprobs[row, :end].tolist(), "length" if end == UNFINISHED else "stop")
        for row, end in enumerate(ends)
    ]

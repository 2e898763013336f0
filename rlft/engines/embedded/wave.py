"""The sampling loop that every decoder shares: requests go in waves, and finished rows leave their wave."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlft.engines.embedded.forward import OUT_OF_MEMORY
from rlft.engines.embedded.sampler import draw_uniforms
from rlft.engines.engine import Completion, Request, Sampling
from rlft.engines.stop_words import stop_word_end
from rlft.errors import RunError

MAX_ROWS = 512
UNFINISHED = 2**62  # the end of a row that has not stopped


@dataclass(frozen=True)
class Wave:
    """Requests that are decoded together, one row each."""

    prompts: list[tuple[int, ...]]  # each distinct prompt once
    prompt_of_row: list[int]
    seeds: list[int]
    sampling: Sampling
    sampled: int  # how many ids at each prompt's end come from earlier legs

    @classmethod
    def of(cls, requests: Sequence[Request], sampling: Sampling, sampled: int) -> "Wave":
        index: dict[tuple[int, ...], int] = {}
        prompt_of_row = [index.setdefault(request.prompt_ids, len(index)) for request in requests]
        return cls(list(index), prompt_of_row, [request.seed for request in requests], sampling, sampled)

    @property
    def rows(self) -> int:
        return len(self.seeds)

    @property
    def longest_prompt(self) -> int:
        return max(map(len, self.prompts))

    def uniforms(self, device: torch.device) -> Tensor:
        return draw_uniforms(self.seeds, self.sampled + self.sampling.max_tokens)[:, self.sampled :].to(device)


WaveOf = Callable[[Sequence[Request]], Wave]


class Batch(Protocol):
    """The unfinished rows of one wave."""

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        """One or more further tokens and their log-probs, both [rows, n], for rows that have `position` so far."""

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, numbered as in the last `advance`."""


class Decoder(Protocol):
    """One way to run the model. It lives for one `generate` call."""

    shortest_leg: int  # the fewest tokens after which it pays to read unfinished rows again; see `generate`

    def memory(self, wave: Wave) -> int:
        """The most bytes that this wave should need."""

    def start(self, wave: Wave) -> Batch:
        """Read the wave's prompts."""


def generate(
    decoder: Decoder,
    requests: Sequence[Request],
    sampling: Sampling,
    tokenizer: PreTrainedTokenizerBase,
    budget: int,
    sampled: int = 0,
) -> list[Completion]:
    """Sample every request within `budget` bytes. The last `sampled` ids of each prompt begin its completion.

    Most rows end long before `max_tokens`. So where there is no room for all of that, the rows first go a shorter leg
    together, and the unfinished ones are then read again as prompts. A leg at least doubles a row, to bound that work.
    """
    leg = max([decoder.shortest_leg, *(len(request.prompt_ids) for request in requests)])
    wave_of = partial(Wave.of, sampling=sampling, sampled=sampled)
    if not requests or 2 * leg > sampling.max_tokens or decoder.memory(wave_of(requests[:MAX_ROWS])) <= budget:
        return _in_waves(decoder, requests, wave_of, tokenizer, budget)
    first, rest = (replace(sampling, max_tokens=count) for count in (leg, sampling.max_tokens - leg))
    completions = _in_waves(decoder, requests, partial(wave_of, sampling=first), tokenizer, budget)
    heads = {i: head for i, head in enumerate(completions) if head.finish_reason == "length"}
    going = [replace(requests[i], prompt_ids=(*requests[i].prompt_ids, *head.token_ids)) for i, head in heads.items()]
    tails = generate(decoder, going, rest, tokenizer, budget, sampled + leg)
    for (i, head), tail in zip(heads.items(), tails, strict=True):
        completions[i] = Completion(head.token_ids + tail.token_ids, head.logprobs + tail.logprobs, tail.finish_reason)
    return completions


def _in_waves(
    decoder: Decoder, requests: Sequence[Request], wave_of: WaveOf, tokenizer: PreTrainedTokenizerBase, budget: int
) -> list[Completion]:
    """Each wave should fit into `budget` bytes. One that does not after all is halved."""
    waiting = sorted(range(len(requests)), key=lambda i: len(requests[i].prompt_ids))  # less padding
    completions: dict[int, Completion] = {}
    while len(completions) < len(requests):
        chosen = waiting[len(completions) : len(completions) + MAX_ROWS]
        wave = _largest_wave(decoder, [requests[i] for i in chosen], wave_of, budget)
        try:
            completions.update(zip(chosen, _decode(decoder.start(wave), wave, tokenizer), strict=False))
        except torch.OutOfMemoryError as error:
            if wave.rows == 1:
                raise RunError(OUT_OF_MEMORY) from error
            budget = decoder.memory(wave) // 2
    return [completions[i] for i in range(len(requests))]


def _largest_wave(decoder: Decoder, requests: list[Request], wave_of: WaveOf, budget: int) -> Wave:
    """The leading requests that fit, and at least one."""
    counts = range(1, len(requests) + 1)
    return wave_of(requests[: bisect_right(counts, budget, lo=1, key=lambda n: decoder.memory(wave_of(requests[:n])))])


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
            prompt = wave.prompts[wave.prompt_of_row[row]]
            reply = [*prompt[len(prompt) - wave.sampled :], *tokens[row, : min(position, ends[row])].tolist()]
            if end := stop_word_end(tokenizer, sampling.stop_words, reply, checked=wave.sampled + start):
                ends[row] = end - wave.sampled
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

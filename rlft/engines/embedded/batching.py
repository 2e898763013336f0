"""The sampling loop that every decoder shares: requests go in batches, and finished rows leave their batch."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlft.data.sample import Prefix
from rlft.engines.embedded.forward import OUT_OF_MEMORY
from rlft.engines.embedded.sampler import draw_uniforms
from rlft.engines.engine import Completion, Request, Sampling
from rlft.engines.stop_words import stop_word_end
from rlft.errors import RunError

MAX_ROWS = 512
UNFINISHED = 2**62  # the end of a row that has not stopped


@dataclass(frozen=True)
class DecodeBatch:
    """Requests that are decoded together, one row each."""

    prompts: list[tuple[int, ...]]  # each distinct prompt once
    prompt_of_row: list[int]
    seeds: list[int]
    limits: list[int]  # each row's most tokens
    sampling: Sampling  # with the largest of those
    sampled: int  # how many ids at each prompt's end come from earlier segments

    @classmethod
    def of(cls, requests: Sequence[Request], sampled: int) -> "DecodeBatch":
        index: dict[Prefix, int] = {}
        prompt_of_row = [index.setdefault(request.prefix, len(index)) for request in requests]
        seeds, limits = [each.seed for each in requests], [each.sampling.max_tokens for each in requests]
        sampling = replace(requests[0].sampling, max_tokens=max(limits))
        return cls([prefix.token_ids for prefix in index], prompt_of_row, seeds, limits, sampling, sampled)

    @property
    def rows(self) -> int:
        return len(self.seeds)

    @property
    def longest_prompt(self) -> int:
        return max(map(len, self.prompts))

    def uniforms(self, device: torch.device) -> Tensor:
        return draw_uniforms(self.seeds, self.sampled + self.sampling.max_tokens)[:, self.sampled :].to(device)


BatchOf = Callable[[Sequence[Request]], DecodeBatch]


class Decoding(Protocol):
    """The unfinished rows of one batch."""

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        """One or more further tokens and their log-probs, both [rows, n], for rows that have `position` so far."""

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, numbered as in the last `advance`."""


class Decoder(Protocol):
    """One way to run the model. It lives for one `generate` call."""

    shortest_segment: int  # the fewest tokens after which it pays to read unfinished rows again; see `generate`

    def memory(self, batch: DecodeBatch) -> int:
        """The most bytes that this batch should need."""

    def start(self, batch: DecodeBatch) -> Decoding:
        """Read the batch's prompts."""


def generate(
    decoder: Decoder, requests: Sequence[Request], tokenizer: PreTrainedTokenizerBase, budget: int, sampled: int = 0
) -> list[Completion]:
    """Sample within `budget` bytes. The requests' sampling differs only in `max_tokens`.

    Most rows end long before that. So where there is no room for all of it, the rows first go a shorter segment
    together, and the unfinished ones are then read again as prompts, whose last `sampled` ids begin the completion.
    A segment at least doubles a row, to bound that work.
    """
    segment = max([decoder.shortest_segment, *(request.prefix.length for request in requests)])
    batch_of, limits = partial(DecodeBatch.of, sampled=sampled), [request.sampling.max_tokens for request in requests]
    if 2 * segment > max(limits, default=0) or decoder.memory(batch_of(requests[:MAX_ROWS])) <= budget:
        return _in_batches(decoder, requests, batch_of, tokenizer, budget)

    def going_on(i: int, token_ids: list[int], limit: int) -> Request:
        prefix = Prefix.of([*requests[i].prefix.token_ids, *token_ids]) if token_ids else requests[i].prefix
        return replace(requests[i], prefix=prefix, sampling=replace(requests[i].sampling, max_tokens=limit))

    first = [going_on(i, [], min(limit, segment)) for i, limit in enumerate(limits)]
    completions = _in_batches(decoder, first, batch_of, tokenizer, budget)
    heads = {i: head for i, head in enumerate(completions) if head.finish_reason == "length" and limits[i] > segment}
    going = [going_on(i, head.token_ids, limits[i] - segment) for i, head in heads.items()]
    tails = generate(decoder, going, tokenizer, budget, sampled + segment)
    for (i, head), tail in zip(heads.items(), tails, strict=True):
        completions[i] = Completion(head.token_ids + tail.token_ids, head.logprobs + tail.logprobs, tail.finish_reason)
    return completions


def _in_batches(
    decoder: Decoder, requests: Sequence[Request], batch_of: BatchOf, tokenizer: PreTrainedTokenizerBase, budget: int
) -> list[Completion]:
    """Each batch should fit into `budget` bytes. One that does not after all is halved."""
    waiting = sorted(range(len(requests)), key=lambda i: requests[i].prefix.length)  # less padding
    completions: dict[int, Completion] = {}
    while len(completions) < len(requests):
        chosen = waiting[len(completions) : len(completions) + MAX_ROWS]
        batch = _largest_batch(decoder, [requests[i] for i in chosen], batch_of, budget)
        try:
            completions.update(zip(chosen, _decode(decoder.start(batch), batch, tokenizer), strict=False))
        except torch.OutOfMemoryError as error:
            if batch.rows == 1:
                raise RunError(OUT_OF_MEMORY) from error
            budget = decoder.memory(batch) // 2
    return [completions[i] for i in range(len(requests))]


def _largest_batch(decoder: Decoder, requests: list[Request], batch_of: BatchOf, budget: int) -> DecodeBatch:
    """The leading requests that fit, and at least one."""
    counts = range(1, len(requests) + 1)
    return batch_of(
        requests[: bisect_right(counts, budget, lo=1, key=lambda n: decoder.memory(batch_of(requests[:n])))]
    )


def _decode(decoding: Decoding, batch: DecodeBatch, tokenizer: PreTrainedTokenizerBase) -> list[Completion]:
    sampling = batch.sampling
    tokens = np.zeros((batch.rows, sampling.max_tokens), dtype=np.int64)
    logprobs = np.zeros(tokens.shape, dtype=np.float32)
    stop_ids = np.array(sampling.stop_token_ids, dtype=np.int64)
    ends = np.full(batch.rows, UNFINISHED)  # how many tokens each stopped row keeps
    rows, limits, position = np.arange(batch.rows), np.array(batch.limits), 0
    while len(rows):
        new_tokens, new_logprobs = (tensor.cpu().numpy() for tensor in decoding.advance(position))
        start, position = position, position + new_tokens.shape[1]
        tokens[rows, start:position], logprobs[rows, start:position] = new_tokens, new_logprobs
        is_stop = np.isin(new_tokens, stop_ids)
        ends[rows] = np.where(is_stop.any(1), start + is_stop.argmax(1) + 1, UNFINISHED)
        for row in rows if sampling.stop_words else ():
            prompt = batch.prompts[batch.prompt_of_row[row]]
            reply = [*prompt[len(prompt) - batch.sampled :], *tokens[row, : min(position, ends[row])].tolist()]
            if end := stop_word_end(tokenizer, sampling.stop_words, reply, checked=batch.sampled + start):
                ends[row] = end - batch.sampled
        (going,) = np.nonzero((ends[rows] == UNFINISHED) & (limits[rows] > position))
        if 0 < len(going) < len(rows):
            decoding.keep(torch.from_numpy(going))
        rows = rows[going]
    if np.isnan(logprobs).any():
        raise RunError("The model's logits are not finite. Lower --learning_rate, or use --torch_dtype bfloat16.")
    return [
        Completion(tokens[row, :end].tolist(), logprobs[row, :end].tolist(), "length" if end < ends[row] else "stop")
        for row, end in enumerate(np.minimum(ends, limits))
    ]

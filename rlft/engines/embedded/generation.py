"""A request under way, and what a decoder does with many of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from rlft.engines.embedded.sampler import draw_uniforms
from rlft.engines.engine import Completion, Request
from rlft.engines.stop_words import stop_word_end
from rlft.errors import RunError


class Generation:
    """It holds all that is needed to go on, so a decoder may drop its cache at any time and read it again."""

    def __init__(self, request: Request) -> None:
        self.request, self.sampling = request, request.sampling
        self.token_ids = list(request.prefix.token_ids)  # the prompt, and then what was sampled
        self.logprobs: list[float] = []
        self.limit = request.prefix.length + request.sampling.max_tokens
        self.finish_reason: Literal["stop", "length"] | None = None
        self.met_stop_word = False

    def uniforms(self, length: int, count: int) -> np.ndarray:
        """[up to count, 2] random numbers for the tokens that follow its first `length`."""
        first = length - self.request.prefix.length
        return self._uniforms[first : first + count]

    def extend(
        self, token_ids: list[int], logprobs: list[float], stop_ids: frozenset[int], tokenizer: PreTrainedTokenizerBase
    ) -> None:
        """Take these tokens, up to the one that ends the reply."""
        start, checked = self.request.prefix.length, len(self.logprobs)
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if math.isnan(logprob):
                raise RunError(
                    "The model's logits are not finite. Lower --learning_rate, or use --torch_dtype bfloat16."
                )
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            if token in stop_ids or len(self.token_ids) == self.limit:
                self.finish_reason = "stop" if token in stop_ids else "length"
                break
        words = self.sampling.stop_words
        if words and (end := stop_word_end(tokenizer, words, self.token_ids[start:], checked)):
            del self.token_ids[start + end :], self.logprobs[end:]
            self.finish_reason, self.met_stop_word = "stop", True

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(self.token_ids[self.request.prefix.length :], self.logprobs, self.finish_reason)

    @cached_property
    def _uniforms(self) -> np.ndarray:
        return draw_uniforms(self.request.seed, self.sampling.max_tokens)


Progress = list[tuple[Generation, list[int], list[float]]]  # new tokens and their log-probs


class Decoder(Protocol):
    """One way to run the model, within a budget of bytes that it exceeds only to serve a single generation."""

    def advance(self, unfinished: Sequence[Generation]) -> Progress:
        """Work on as many as fit, the first ones first. Their sampling differs only in `max_tokens`.

        The caller extends each with its progress, which may go past its end, before it calls again.
        """


def advance(decoder: Decoder, unfinished: Sequence[Generation], tokenizer: PreTrainedTokenizerBase) -> None:
    stop_ids = frozenset(unfinished[0].sampling.stop_token_ids)
    for generation, token_ids, logprobs in decoder.advance(unfinished):
        generation.extend(token_ids, logprobs, stop_ids, tokenizer)


def complete(decoder: Decoder, generations: Sequence[Generation], tokenizer: PreTrainedTokenizerBase) -> None:
    while unfinished := [each for each in generations if not each.finish_reason]:
        advance(decoder, unfinished, tokenizer)

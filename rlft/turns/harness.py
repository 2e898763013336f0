"""What plays an episode, and its simplest case: one reply to the prompt."""

import asyncio
from typing import Any, Protocol

import numpy as np

from rlft.data.episode import Episode
from rlft.data.sample import Sample
from rlft.engines.engine import Engine, Request, Sampling


class Harness(Protocol):
    async def play(self, episode: Episode, engine: Engine, sampling: Sampling) -> None:
        """From the episode's prompt and seed, fill in its samples and its text. Many episodes are played at once."""

    def close(self) -> None: ...


class OneTurn:
    def __init__(self, tokenizer: Any) -> None:
        # A fast tokenizer's own batches use all cores.
        self._decode = tokenizer.backend_tokenizer.decode_batch if tokenizer.is_fast else tokenizer.batch_decode
        self._undecoded: dict[Episode, list[int]] = {}

    async def play(self, episode: Episode, engine: Engine, sampling: Sampling) -> None:
        prompt = episode.prompt
        reply = await engine.generate(Request(prompt.prefix, episode.seed, sampling, episode.id))
        ids, logprobs = reply.token_ids, np.array(reply.logprobs, np.float32)
        fields = {"rollout_logprobs": logprobs, "teacher_prefix": prompt.teacher_prefix, "version": reply.version}
        episode.samples = [Sample.of(prompt.prefix, ids, True, **fields)]
        episode.finish_reason, episode.sampled_tokens = reply.finish_reason, len(ids)
        # Only the closing stop token is left out: tags such as <think> can be special tokens too.
        self._undecoded[episode] = ids[:-1] if ids[-1] in sampling.stop_token_ids else ids
        await asyncio.sleep(0)  # for the others that the same step has ended
        replies, self._undecoded = self._undecoded, {}
        texts = self._decode(list(replies.values()), skip_special_tokens=False) if replies else ()
        for each, text in zip(replies, texts, strict=True):
            each.text = text

    def close(self) -> None:
        """It holds nothing."""

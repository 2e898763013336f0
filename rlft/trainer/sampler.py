"""Turn prompts into scored completions. Each rank samples its share of the groups, and all ranks get all of them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlft.data.prompt import Prompt
from rlft.engines.engine import Completion, Engine, Request, Sampling
from rlft.rewards import Rewards
from rlft.rewards.sample import Sample
from rlft.run.stopwatch import Stopwatch
from rlft.runtime.mesh import Mesh
from rlft.runtime.workers import in_background
from rlft.turns.conversation import Trajectory
from rlft.turns.harness import Turns

Verdict = dict[str, Any]  # one completion's `scores`, and the `extras` and `metrics` that its rewards logged


@dataclass
class Draw:
    """Groups of completions whose rewards may still be on their way."""

    prompts: Sequence[Prompt]
    group_size: int
    completions: list[Completion]
    texts: list[str]
    own_verdicts: Callable[[], list[Verdict]]  # waits for the rewards of this rank's groups


@dataclass
class Sampler:
    engine: Engine
    sampling: Sampling
    tokenizer: PreTrainedTokenizerBase
    rewards: Rewards
    mesh: Mesh
    stopwatch: Stopwatch
    total_steps: int
    make_room: Callable[[], AbstractContextManager[None]]
    pause: Callable[[], AbstractContextManager[None]]  # holds an engine whose background work would slow the trainer
    samples_alone: bool  # see Mesh.together
    turns: Turns | None = None
    stale: bool = True  # the policy has changed since the engine last took its weights

    def draw(self, prompts: Sequence[Prompt], group_size: int, stream: str, position: int, step: int) -> Draw:
        self.sync()
        with self.stopwatch.time("rollout"), self.make_room():
            work = partial(self.draw_own, prompts, group_size, stream, position, step)
            own = self.mesh.together(work, self.samples_alone)
        return self.gather(own, prompts)

    def sync(self) -> None:
        if self.stale:
            with self.stopwatch.time("sync"):
                self.mesh.together(self.engine.sync_weights)
            self.stale = False

    @contextmanager
    def computing(self, phase: str) -> Iterator[None]:
        """A timed phase of the trainer's own work on the model."""
        with self.stopwatch.time(phase), self.pause():
            yield

    def draw_own(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        stream: str,
        position: int,
        step: int,
        after: Future[Draw] | None = None,
    ) -> Draw:
        """This rank's groups. A sample's seed follows from `stream` and its place in it, whoever samples it.

        Rewards see one batch at a time, so they first finish the draw that this one comes `after`.
        """
        places = self.mesh.share(range(len(prompts)))
        starts = [
            (prompts[place], sample_seed(f"{stream}/{position + place}/{member}"))
            for place in places
            for member in range(group_size)
        ]
        completions = self._complete(starts)
        own = self.mesh.share(prompts)
        texts = reply_texts(completions, self.tokenizer, self.sampling)
        samples = [
            c.as_sample(prompt) if isinstance(c, Trajectory) else Sample(prompt, c.token_ids, text, c.finish_reason)
            for (prompt, _), c, text in zip(starts, completions, texts, strict=True)
        ]
        if self.rewards.needs_main_thread:  # which asks for them in order
            verdicts: Callable[[], list[Verdict]] = cache(partial(self._judge, samples, step))
        else:
            verdicts = in_background(self._judge, samples, step, after).result
        return Draw(own, group_size, completions, texts, verdicts)

    def gather(self, own: Draw, prompts: Sequence[Prompt]) -> Draw:
        entries = self.mesh.gather([(vars(c), text) for c, text in zip(own.completions, own.texts, strict=True)])
        completions = [(Trajectory if self.turns else Completion)(**fields) for fields, _ in entries]
        return Draw(prompts, own.group_size, completions, [text for _, text in entries], own.own_verdicts)

    def verdicts(self, draw: Draw) -> list[Verdict]:
        with self.stopwatch.time("reward"):
            return self.mesh.gather(self.mesh.together(draw.own_verdicts, alone=True))

    def _complete(self, starts: list[tuple[Prompt, int]]) -> list[Completion]:
        if self.turns:
            return [*self.turns.play(self.engine, self.sampling, starts, self.mesh.gather)]
        return self.engine.generate([Request(prompt.token_ids, seed) for prompt, seed in starts], self.sampling)

    def _judge(self, samples: list[Sample], step: int, after: Future[Draw] | None = None) -> list[Verdict]:
        if after:
            after.result().own_verdicts()
        scores = self.rewards.score(samples, step, self.total_steps)
        pairs = zip(scores, self.rewards.extras, strict=True)
        return [{"scores": own, "extras": extras, "metrics": self.rewards.metrics} for own, extras in pairs]


def reply_texts(completions: Sequence[Completion], tokenizer: PreTrainedTokenizerBase, sampling: Sampling) -> list[str]:
    """Only the closing stop token is left out: tags such as <think> can be special tokens too."""
    replies = [c.token_ids[:-1] if c.token_ids[-1] in sampling.stop_token_ids else c.token_ids for c in completions]
    if tokenizer.is_fast:  # on all cores, where transformers' batch_decode uses one
        return tokenizer.backend_tokenizer.decode_batch(replies, skip_special_tokens=False)
    return [tokenizer.decode(reply) for reply in replies]


def sample_seed(place: str) -> int:
    return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=8).digest()) >> 1

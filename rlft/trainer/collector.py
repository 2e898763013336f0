"""Turn prompts into scored episodes, for training, evaluation and inference. Each rank plays its share."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache, partial

from rlft.data.episode import Episode
from rlft.data.prompt import Prompt
from rlft.engines.engine import Engine, Sampling
from rlft.rewards import Rewards
from rlft.run.stopwatch import Stopwatch
from rlft.runtime.event_loop import EventLoop
from rlft.runtime.transfer import announce
from rlft.runtime.workers import in_background
from rlft.turns.harness import Harness

PROMPTS_PER_ROLLOUT = 512  # held-out ones, per rank
CLEAN_UP_SECONDS = 10  # for environments, which hold processes and leases


@dataclass(eq=False)
class Rollout:
    """The groups of some prompts, from their start to their rewards."""

    own: list[Episode]
    playing: list[Future]
    wait_for_rewards: Callable[[], None]
    serving: Future | None = None  # the thread that steps the engine meanwhile
    episodes: list[Episode] = field(default_factory=list)  # of all ranks, once they are played


@dataclass
class Collector:
    engine: Engine
    harness: Harness
    sampling: Sampling
    rewards: Rewards
    total_steps: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    version: int = 0  # of the policy's weights. The engine takes them when a rollout starts

    def __post_init__(self) -> None:
        self.mesh, self._loop = self.engine.mesh, EventLoop()
        self._threads: list[Future] = []
        self._scoring: Future | None = None

    def episodes(self, prompts: Sequence[Prompt], size: int, position: int, stream: str) -> list[Episode]:
        """This rank's share. An episode's seed follows from `stream` and its place in it, whoever plays it."""
        return [
            Episode(group * size + member, group, prompt=prompt, seed=seed_of(f"{stream}/{group}/{member}"))
            for group, prompt in self.mesh.share(list(enumerate(prompts, position)))
            for member in range(size)
        ]

    def start(self, own: list[Episode], step: int, ahead: bool = False) -> Rollout:
        """`ahead` plays them at once, or else alongside the rollout that is finished next."""
        with self.stopwatch.time("sync"):
            self.engine.publish(self.version)
        playing = self._loop.start(self.harness.play(episode, self.engine, self.sampling) for episode in own)
        score = partial(self._score, own, playing, step)
        if not self.rewards.needs_main_thread:  # which asks for them in order
            self._scoring = in_background(score, self._scoring)
        serving = in_background(self.engine.serve, playing) if ahead and self.engine.overlaps_update else None
        self._threads = [thread for thread in (*self._threads, serving) if thread and not thread.done()]
        return Rollout(own, playing, self._scoring.result if self._scoring else cache(score), serving)

    def finish(self, rollout: Rollout) -> list[Episode]:
        """Wait until it is played."""
        if not rollout.episodes:
            with self.stopwatch.time("rollout"):
                self.engine.finish(rollout.playing, rollout.serving, self.version)
                rollout.episodes = announce(self.mesh, rollout.own)
        return rollout.episodes

    def grade(self, rollout: Rollout) -> list[Episode]:
        """Wait until it is played and scored."""
        episodes = self.finish(rollout)
        with self.stopwatch.time("reward"):
            self.mesh.together(rollout.wait_for_rewards, alone=True)
            results = self.mesh.gather([(episode.scores, episode.metrics) for episode in rollout.own])
        for episode, result in zip(episodes, results, strict=True):
            episode.scores, episode.metrics = result
        return episodes

    def held_out(
        self, prompts: Sequence[Prompt], size: int, seed: int, step: int, stride: int = PROMPTS_PER_ROLLOUT
    ) -> Iterator[Rollout]:
        """Every evaluation and `rlft infer` use the same random streams, so two of them differ only by the weights."""
        stride *= self.mesh.size
        for start in range(0, len(prompts), stride):
            own = self.episodes(prompts[start : start + stride], size, start, f"{seed}/eval")
            self.grade(rollout := self.start(own, step))
            yield rollout

    def close(self) -> None:
        """An engine cannot be closed while it samples. A resumed run plays the unfinished rollouts again."""
        self._loop.close(CLEAN_UP_SECONDS)
        wait(self._threads)

    def _score(self, episodes: list[Episode], playing: list[Future], step: int, before: Future | None = None) -> None:
        """Rewards see one rollout at a time, so they first finish the one `before`."""
        for future in filter(None, [*playing, before]):
            future.result()
        scores = self.rewards.score(episodes, step, self.total_steps)
        for episode, own, extras in zip(episodes, scores, self.rewards.extras, strict=True):
            episode.scores, episode.extras, episode.metrics = own, extras, self.rewards.metrics | episode.metrics


def seed_of(place: str) -> int:
    return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=8).digest()) >> 1

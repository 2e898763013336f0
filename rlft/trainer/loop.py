"""The loop of GRPO, GKD and SFT."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from rlft.backends.backend import Backend
from rlft.data.episode import Episode
from rlft.run.outcome import Evaluation
from rlft.run.run import Run
from rlft.trainer.method import Method


class EpisodeSource(Protocol):
    """Where episodes come from. It never touches a model. All ranks get all episodes, and hold their own samples."""

    position: int  # rows drawn so far
    reuse: int  # how often each episode is trained on
    has_held_out: bool

    def draw(self, step: int) -> list[Episode]:
        """The next episodes. Their rewards may still be on their way."""

    def grade(self, episodes: list[Episode]) -> None:
        """Give the episodes that were just drawn their rewards and advantages."""

    def catch_up(self) -> None:
        """The host's work that no gradient waits for."""

    def publish(self, version: int) -> None:
        """The weights have changed."""

    def paused(self) -> AbstractContextManager[None]:
        """Hold any sampling that would slow the back end."""

    def held_out(self, step: int) -> tuple[list[Episode], Evaluation]: ...


@dataclass
class Trainer:
    run: Run
    source: EpisodeSource
    method: Method
    backend: Backend
    buffer: list[Episode] = field(default_factory=list)  # an episode that is trained on again is in it more than once

    def __post_init__(self) -> None:
        self.source.position, self.buffer = self.run.progress.position, list(self.run.progress.buffer)
        self.source.publish(self.run.step)

    def train(self) -> None:
        with self.run.saved_on_stop():
            while self.run.goes_on(self.evaluate if self.source.has_held_out else None):
                self.train_step()

    def train_step(self) -> None:
        run, source, method = self.run, self.source, self.method
        learning_rate = run.start_step()
        batch = self.take(run.schedule.episodes_in(run.step))
        with self.computing("update"):
            outputs = method.forward_backward(batch, meanwhile=source.catch_up)
        with self.computing("score"):
            method.remember_policy(self.buffer)
        with self.computing("update"):
            if run.health.allows_step(outputs.grad_norm):
                self.backend.step(learning_rate, outputs.grad_norm)
            method.follow_policy(run.step + 1)
        source.publish(run.step + 1)
        run.finish_step(outputs.metrics | {"grad_norm": outputs.grad_norm}, source.position, self.buffer)

    def take(self, count: int) -> list[Episode]:
        """Fill the buffer as far as needed, and take the next step's episodes out of it."""
        while len(self.buffer) < count:
            episodes = self.source.draw(self.run.step)
            with self.computing("score"):  # while the rewards are computed
                self.run.note(self.method.score(episodes))
            self.source.grade(episodes)
            self.buffer += episodes * self.source.reuse
        batch, self.buffer = self.buffer[:count], self.buffer[count:]
        return batch

    def evaluate(self) -> Evaluation:
        episodes, evaluation = self.source.held_out(self.run.step)
        with self.computing("score"):
            evaluation.metrics.update(self.method.measure(episodes))
        return evaluation

    @contextmanager
    def computing(self, phase: str) -> Iterator[None]:
        with self.run.stopwatch.time(phase), self.source.paused():
            yield

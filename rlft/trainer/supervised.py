"""SFT: the dataset's replies as episodes, and the mean cross-entropy of their tokens."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from rlft.backends.backend import Loss
from rlft.data.episode import Episode
from rlft.data.examples import UNTRAINED, Example, Examples
from rlft.data.sample import Prefix, Sample
from rlft.loss import Head, LossOutput
from rlft.loss.fused import TokenLoss, fused_loss
from rlft.run.outcome import Evaluation
from rlft.run.schedule import OfflineSchedule
from rlft.runtime.mesh import Mesh
from rlft.runtime.transfer import announce
from rlft.trainer.method import Method, by_tokens

_LOSS = Loss(lambda batch: cross_entropy(*batch.states, batch.targets, batch.samples[0].weight))


def cross_entropy(hidden: Tensor, head: Head, targets: Tensor, weight: float) -> LossOutput:
    loss = TokenLoss(lambda _, scores: (-weight * scores.logprobs, {"entropy": scores.entropy}), reports_accuracy=True)
    return fused_loss(hidden, head, targets, 1.0, loss)


class Supervised(Method):
    def weigh(self, episodes: Sequence[Episode]) -> tuple[dict[Sample, Sample], Loss]:
        return by_tokens(episodes), _LOSS

    def measure(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return self.backend.forward(list(by_tokens(episodes)), _LOSS).metrics


@dataclass(eq=False)
class WrittenReplies:
    """Each row is an episode, and each rank reads its share of a step's rows."""

    rows: Examples
    validation: Examples | None
    schedule: OfflineSchedule
    mesh: Mesh
    position: int = 0
    reuse: int = 1
    paused = nullcontext

    def __post_init__(self) -> None:
        self.has_held_out = bool(self.validation)
        self._own_at = lru_cache(maxsize=1)(lambda position: self._read(self.rows, self.schedule.rows_at(position)))

    def draw(self, step: int) -> list[Episode]:
        own, self.position = self._own_at(self.schedule.position_at(step)), self.schedule.position_at(step + 1)
        return announce(self.mesh, own)

    def catch_up(self) -> None:
        self._own_at(self.position)

    def held_out(self, step: int) -> tuple[list[Episode], Evaluation]:
        assert self.validation
        return announce(self.mesh, self._read(self.validation, range(len(self.validation)))), Evaluation(step, {})

    def grade(self, episodes: list[Episode]) -> None:
        """They have no rewards."""

    def publish(self, version: int) -> None:
        """Nothing samples."""

    def _read(self, rows: Examples, indices: Iterable[int]) -> list[Episode]:
        return [Episode(index, index, list(map(_sample, rows[index]))) for index in self.mesh.share(list(indices))]


def _sample(example: Example) -> Sample:
    ids, is_trained = example["input_ids"], np.array(example["labels"]) != UNTRAINED
    start = int(is_trained.argmax())
    return Sample.of(Prefix.of(ids[:start]), ids[start:], is_trained[start:])

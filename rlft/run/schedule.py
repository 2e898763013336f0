"""How long a run is, which rows it takes in turn, and what falls due at each step."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rlft.errors import UserError


@dataclass(frozen=True)
class Schedule(ABC):
    args: Any  # a training job
    row_count: int

    @property
    @abstractmethod
    def steps_per_epoch(self) -> float: ...

    @abstractmethod
    def episodes_in(self, steps_done: int) -> int: ...

    @abstractmethod
    def rows_at(self, position: int) -> list[int]:
        """The rows that are drawn together, `position` rows into the run."""

    @property
    def total_steps(self) -> int:
        optimization = self.args.optimization
        if optimization.max_steps > 0:
            return optimization.max_steps
        return max(1, math.ceil(round(optimization.num_train_epochs * self.steps_per_epoch, 6)))

    def learning_rate(self, steps_done: int) -> float:
        """The rates of transformers' schedulers of the same names, except that `constant` warms up if asked to."""
        optimization, kind = self.args.optimization, self.args.optimization.lr_scheduler_type
        assert optimization.learning_rate is not None
        warmup = optimization.warmup_steps or math.ceil(optimization.warmup_ratio * self.total_steps)
        if steps_done < warmup:
            return optimization.learning_rate * steps_done / warmup
        progress = (steps_done - warmup) / max(1, self.total_steps - warmup)
        factor = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}.get(kind, 1.0)
        return optimization.learning_rate * factor

    def logs(self, step: int) -> bool:
        return step == 1 or self._due(step, "steps", self.args.output.logging_steps)

    def evaluates(self, step: int) -> bool:
        strategy = self.args.evaluation.eval_strategy
        return strategy != "no" and (step == 0 or self._due(step, strategy, self.args.evaluation.eval_steps))

    def saves(self, step: int) -> bool:
        return step > 0 and self._due(step, self.args.output.save_strategy, self.args.output.save_steps)

    def _due(self, step: int, strategy: str | None, interval: int | None) -> bool:
        if step == self.total_steps:
            return True
        if strategy == "epoch":
            return step // self.steps_per_epoch > (step - 1) // self.steps_per_epoch
        return strategy == "steps" and interval is not None and step % interval == 0


@dataclass(frozen=True)
class OnlineSchedule(Schedule):
    """For a run that samples. An epoch's short last rollout is dropped."""

    def __post_init__(self) -> None:
        if self.row_count < (needed := self.args.batch.prompts_per_rollout):
            raise UserError(
                f"One batch needs {needed} prompts, and the dataset has {self.row_count} to train on. "
                f"Lower the batch size, or repeat the rows with --dataset 'NAME#{needed}'."
            )

    @property
    def rows_per_epoch(self) -> int:
        return self.row_count - self.row_count % self.args.batch.prompts_per_rollout

    @property
    def steps_per_epoch(self) -> float:
        grpo = self.args.grpo
        return self.rows_per_epoch * grpo.num_generations * grpo.num_iterations / self.args.batch.step_rows

    def episodes_in(self, steps_done: int) -> int:
        return self.args.batch.step_rows

    def rows_at(self, position: int) -> list[int]:
        epoch, start = divmod(position, self.rows_per_epoch)
        order = prompt_order(self.row_count, self.args.data.dataset_shuffle, self.args.data.data_seed, epoch)
        return order[start : start + self.args.batch.prompts_per_rollout].tolist()


class OfflineSchedule(Schedule):
    """For a run on written replies. It takes the rows as transformers' Trainer does, with a short last step."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.args.step_rows)

    def position_at(self, steps_done: int) -> int:
        epoch, steps = divmod(steps_done, self.steps_per_epoch)
        return epoch * self.row_count + steps * self.args.step_rows

    def episodes_in(self, steps_done: int) -> int:
        return self.position_at(steps_done + 1) - self.position_at(steps_done)

    def rows_at(self, position: int) -> list[int]:
        epoch, start = divmod(position, self.row_count)
        order = _row_order(self.row_count, self.args.data.dataset_shuffle, self.args.data.data_seed + epoch)
        return order[start : start + self.args.step_rows].tolist()


@lru_cache(maxsize=1)
def prompt_order(count: int, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count) if shuffle else np.arange(count)


@lru_cache(maxsize=1)
def _row_order(count: int, shuffle: bool, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)) if shuffle else torch.arange(count)

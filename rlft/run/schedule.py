"""How long a run is, which prompts it takes in turn, and what falls due at each step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rlft.arguments.rlhf import RLHFArguments
from rlft.errors import UserError


@dataclass(frozen=True)
class Schedule:
    args: RLHFArguments
    prompt_count: int

    def __post_init__(self) -> None:
        if self.prompt_count < (needed := self.args.batch.prompts_per_rollout):
            raise UserError(
                f"One batch needs {needed} prompts, and the dataset has {self.prompt_count} to train on. "
                f"Lower the batch size, or repeat the rows with --dataset 'NAME#{needed}'."
            )

    @property
    def prompts_per_epoch(self) -> int:
        """A short last batch is dropped."""
        return self.prompt_count - self.prompt_count % self.args.batch.prompts_per_rollout

    @property
    def steps_per_epoch(self) -> float:
        grpo = self.args.grpo
        return self.prompts_per_epoch * grpo.num_generations * grpo.num_iterations / self.args.batch.step_rows

    @property
    def total_steps(self) -> int:
        optimization = self.args.optimization
        if optimization.max_steps > 0:
            return optimization.max_steps
        return max(1, math.ceil(round(optimization.num_train_epochs * self.steps_per_epoch, 6)))

    @property
    def warmup_steps(self) -> int:
        optimization = self.args.optimization
        return optimization.warmup_steps or math.ceil(optimization.warmup_ratio * self.total_steps)

    def prompt_indices(self, position: int) -> list[int]:
        """The batch that starts `position` prompts into the run."""
        epoch, start = divmod(position, self.prompts_per_epoch)
        stop, data = start + self.args.batch.prompts_per_rollout, self.args.data
        if not data.dataset_shuffle:
            return list(range(start, stop))
        return _shuffled(self.prompt_count, data.data_seed, epoch)[start:stop].tolist()

    def learning_rate(self, steps_done: int) -> float:
        """The rates of transformers' schedulers of the same names, except that `constant` warms up if asked to."""
        optimization, kind = self.args.optimization, self.args.optimization.lr_scheduler_type
        assert optimization.learning_rate is not None
        if steps_done < (warmup := self.warmup_steps):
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


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)

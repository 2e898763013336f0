"""The episodes of GRPO and GKD: the place in the data, the groups under way, their rewards, and which are kept."""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rlft.arguments.rlhf import RLHFArguments
from rlft.data.episode import Episode, groups_of, samples_of
from rlft.data.prompt import Prompt
from rlft.data.sample import Sample
from rlft.errors import UserError
from rlft.run.outcome import Evaluation
from rlft.run.run import Run
from rlft.runtime.transfer import announce
from rlft.trainer.advantages import advantages
from rlft.trainer.collector import Collector, Rollout
from rlft.trainer.metrics import completion_records, episode_metrics, has_spread, kept_replies, scores_of


@dataclass(eq=False)
class Rollouts:
    """Every rank follows the same stream of prompts, so it does not depend on their number."""

    args: RLHFArguments
    prompts: Sequence[Prompt]
    validation: Sequence[Prompt] | None
    collector: Collector
    run: Run
    tokenizer: Any
    has_teacher: bool
    position: int = 0

    def __post_init__(self) -> None:
        self.mesh, self.has_held_out, self.reuse = self.run.mesh, bool(self.validation), self.args.grpo.num_iterations
        self._prompts_at = lru_cache(maxsize=3)(lambda at: [self.prompts[i] for i in self.run.schedule.rows_at(at)])
        self._supplied = 0  # episodes, each as often as it is trained on
        self._ahead: list[Rollout] = []  # with async_generate, those from `position` on
        self._drawn: Rollout | None = None  # None for replies from the dataset
        self._unlogged: list[tuple[int, list[Episode]]] = []  # each with its step

    def draw(self, step: int) -> list[Episode]:
        each = self.args.batch.rollout_rows * self.reuse
        self._supplied = each + (self._supplied or math.ceil(step * self.args.batch.step_rows / each) * each)
        if self.args.rlhf_type == "gkd":  # it takes the dataset's replies for some batches
            dice = random.Random(f"{self.args.optimization.seed}/lmbda/{self.position}")
            self.run.note({"sampled_share": (is_sampled := dice.random() < self.args.distillation.lmbda)})
            if not is_sampled:
                self._drawn = None
                return self._written()
        self._drawn = self._next(step)
        return self._with_spread(self._drawn, step) if self.args.grpo.dynamic_sample else self._drawn.episodes

    def grade(self, episodes: list[Episode]) -> None:
        if not self._drawn:
            return
        rewards = self.collector.rewards
        metrics = episode_metrics(self.collector.grade(self._drawn), rewards)
        if self.has_teacher:  # who teaches such groups too, so they are no cause for a warning
            metrics.pop("frac_reward_zero_std", None)
        self.run.note(metrics)
        weights, kl = (torch.tensor(each, dtype=torch.float64) for each in (rewards.weights, [e.kl for e in episodes]))
        values = advantages(scores_of(episodes), weights, [each.group for each in episodes], self.args.objective, kl)
        for episode, advantage in zip(episodes, values.tolist(), strict=True):
            episode.advantage = advantage
        if self.args.output.log_completions:
            self._unlogged.append((self.run.step + 1, episodes))

    def catch_up(self) -> None:
        """Log the completions, and tokenise the next rollout's prompts."""
        while self._unlogged:
            step, episodes = self._unlogged.pop(0)
            self.run.reporter.completions(step, completion_records(episodes, self.collector, self.tokenizer))
        with suppress(UserError):  # a bad prompt is reported if its turn comes
            self._prompts_at(self._next_position)

    def publish(self, version: int) -> None:
        self.collector.version = version

    def paused(self) -> AbstractContextManager[None]:
        return self.collector.engine.paused()

    def settle(self) -> None:
        """Wait until the rollouts under way are scored."""
        for rollout in self._ahead:
            self.collector.grade(rollout)

    def held_out(self, step: int) -> tuple[list[Episode], Evaluation]:
        size = self.args.evaluation.num_generations_eval
        assert self.validation and size
        self.settle()
        rollouts = list(self.collector.held_out(self.validation, size, self.args.optimization.seed, step))
        episodes = [episode for rollout in rollouts for episode in self._filtered(rollout.episodes)]
        replies = kept_replies([episode for rollout in rollouts for episode in rollout.own], self.mesh)
        metrics, (prompt, reply, *_) = episode_metrics(episodes, self.collector.rewards), replies[0]
        return episodes, Evaluation(step, metrics, prompt, reply, replies)

    @property
    def _next_position(self) -> int:
        return self.position + len(self._ahead) * self.args.batch.prompts_per_rollout

    def _next(self, step: int) -> Rollout:
        args, batch = self.args, self.args.batch
        looks_ahead = args.grpo.async_generate and self._supplied < self.run.schedule.total_steps * batch.step_rows
        # Colocated vLLM takes weights while it samples, so the next rollout fills the steps of this one's long tail.
        while looks_ahead and args.engine.mode == "colocate" and len(self._ahead) < 2:
            self._ahead.append(self.collector.start(self._unplayed(), step, ahead=True))
        rollout = self._ahead.pop(0) if self._ahead else self.collector.start(self._unplayed(), step)
        self.position += batch.prompts_per_rollout
        episodes = self._filtered(self.collector.finish(rollout))
        if args.grpo.async_generate:
            self.run.note({"rollout/staleness": step - min(sample.version for sample in samples_of(episodes))})
        if looks_ahead and not self._ahead:
            self._ahead.append(self.collector.start(self._unplayed(), step, ahead=True))
        return rollout

    def _unplayed(self) -> list[Episode]:
        position, stream = self._next_position, f"{self.args.optimization.seed}/train"
        return self.collector.episodes(self._prompts_at(position), self.args.grpo.num_generations, position, stream)

    def _written(self) -> list[Episode]:
        own = self._unplayed()
        self.position += self.args.batch.prompts_per_rollout
        for episode in own:
            prompt = episode.prompt
            episode.samples = [Sample.of(prompt.prefix, prompt.reply_ids or (), teacher_prefix=prompt.teacher_prefix)]
        return announce(self.mesh, own)

    def _filtered(self, episodes: list[Episode]) -> list[Episode]:
        """With overlong_filter, an episode that was cut keeps its place in its group, and has nothing to train."""
        if self.args.objective.overlong_filter:
            for sample in samples_of(episode for episode in episodes if episode.finish_reason == "length"):
                sample.loss_mask, sample.loss_tokens = np.zeros_like(sample.loss_mask), 0
                sample.rollout_logprobs = np.empty(0, np.float32)
        return episodes

    def _with_spread(self, first: Rollout, step: int) -> list[Episode]:
        """DAPO's dynamic sampling. If the extra rollouts fall short, groups without spread fill the batch."""
        groups, rewards = groups_of(self.collector.grade(first)), self.collector.rewards
        wanted = len(groups)
        for _ in range(self.args.grpo.max_resample_times):
            if sum(has_spread(group, rewards) for group in groups) >= wanted:
                break
            groups += groups_of(self.collector.grade(self._next(step)))
        groups.sort(key=lambda group: not has_spread(group, rewards))
        return [episode for group in groups[:wanted] for episode in group]

"""Scored groups of completions, and what the logs say about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlft.data.prompt import Prompt
from rlft.engines.engine import Completion
from rlft.rewards import Rewards
from rlft.trainer.advantages import total_rewards
from rlft.trainer.sampler import Draw, Verdict
from rlft.turns.conversation import Trajectory, trajectory_metrics


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
    texts: list[str]
    verdicts: list[Verdict]
    scores: Tensor  # [completions, rewards], NaN where unscored
    totals: Tensor  # [the completions that have a score]

    @property
    def has_spread(self) -> bool:
        return len(self.totals.unique()) > 1


def make_groups(draw: Draw, verdicts: list[Verdict], rewards: Rewards) -> list[Group]:
    scores = torch.from_numpy(np.array([verdict["scores"] for verdict in verdicts], dtype=float))  # None becomes NaN
    totals = total_rewards(scores, torch.tensor(rewards.weights, dtype=scores.dtype))
    spans = (slice(start, start + draw.group_size) for start in range(0, len(scores), draw.group_size))
    return [
        Group(prompt, draw.completions[span], draw.texts[span], verdicts[span], scores[span], _known(totals[span]))
        for prompt, span in zip(draw.prompts, spans, strict=True)
    ]


def group_metrics(groups: Sequence[Group], reward_names: Sequence[str]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    trajectories = [completion for completion in completions if isinstance(completion, Trajectory)]
    lengths = [sum(map(len, each.reply_ids)) for each in trajectories] or [len(each.token_ids) for each in completions]
    of_rewards = {
        "reward": torch.cat([group.totals for group in groups]).mean().item(),
        "reward_std": sum(_std(group.totals) for group in groups) / len(groups),
        "frac_reward_zero_std": sum(not group.has_spread for group in groups) / len(groups),
    }
    metrics = (of_rewards if reward_names else {}) | {
        "completions/mean_length": sum(lengths) / len(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(c.finish_reason == "length" for c in completions) / len(lengths),
    }
    if trajectories:
        metrics |= trajectory_metrics(trajectories)
    for name, column in zip(reward_names, torch.cat([group.scores for group in groups]).T, strict=True):
        metrics[f"rewards/{name}/mean"] = _known(column).mean().item()
        metrics[f"rewards/{name}/std"] = _std(_known(column))
        if (unscored := column.isnan()).any():
            metrics[f"rewards/{name}/unscored"] = unscored.float().mean().item()
    logged = [verdict["metrics"] for group in groups for verdict in group.verdicts]
    names = {name for entry in logged for name in entry}
    return {name: fmean(entry[name] for entry in logged if name in entry) for name in sorted(names)} | metrics


def completion_records(
    groups: Sequence[Group], prompts: Sequence[str], advantages: Sequence[float], reward_names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """`prompts` and `advantages` have one entry per completion."""
    remaining = zip(prompts, advantages, strict=True)
    for number, group in enumerate(groups):
        for completion, text, verdict in zip(group.completions, group.texts, group.verdicts, strict=True):
            prompt, advantage = next(remaining)
            yield verdict["extras"] | {
                "group": number,
                "prompt": prompt,
                "completion": text,
                "rewards": dict(zip(reward_names, verdict["scores"], strict=True)),
                "advantage": advantage,
                "finish_reason": completion.finish_reason,
            }


def _known(values: Tensor) -> Tensor:
    return values[~values.isnan()]


def _std(values: Tensor) -> float:
    return values.std().item() if len(values) > 1 else 0.0

"""What the logs say about scored episodes."""

from bisect import bisect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlft.data.episode import Episode, groups_of
from rlft.rewards import Rewards
from rlft.runtime.mesh import Mesh
from rlft.trainer.advantages import total_rewards
from rlft.trainer.collector import Collector

KEPT_CHARS = 2**22  # of held-out replies, among which the summary looks for one that changed


def scores_of(episodes: Sequence[Episode]) -> Tensor:
    """[episodes, rewards], NaN where unscored."""
    return torch.from_numpy(np.array([episode.scores for episode in episodes], dtype=float))


def totals_of(episodes: Sequence[Episode], rewards: Rewards) -> Tensor:
    """Of those that have a score."""
    return _known(total_rewards(scores_of(episodes), torch.tensor(rewards.weights, dtype=torch.float64)))


def has_spread(group: Sequence[Episode], rewards: Rewards) -> bool:
    return len(totals_of(group, rewards).unique()) > 1


def episode_metrics(episodes: Sequence[Episode], rewards: Rewards) -> dict[str, float]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    metrics = {name: fmean(each.metrics[name] for each in episodes if name in each.metrics) for name in names}
    if "tools/call_frequency" in metrics:  # an episode counts its failures, and the log shows their share of the calls
        metrics["tools/failure_frequency"] /= metrics["tools/call_frequency"] or 1
    if rewards.names:
        totals = [totals_of(group, rewards) for group in groups_of(episodes)]
        metrics["reward"], metrics["reward_std"] = torch.cat(totals).mean().item(), fmean(map(_std, totals))
        metrics["frac_reward_zero_std"] = fmean(len(each.unique()) <= 1 for each in totals)
    for name, summarise in ("mean", fmean), ("min", min), ("max", max):
        metrics[f"completions/{name}_length"] = summarise([episode.sampled_tokens for episode in episodes])  # type: ignore[operator]
    metrics["completions/clipped_ratio"] = fmean(episode.finish_reason == "length" for episode in episodes)
    for name, column in zip(rewards.names, scores_of(episodes).T, strict=True):
        metrics[f"rewards/{name}/mean"] = _known(column).mean().item()
        metrics[f"rewards/{name}/std"] = _std(_known(column))
        if (unscored := column.isnan()).any():
            metrics[f"rewards/{name}/unscored"] = unscored.float().mean().item()
    return metrics


def completion_records(episodes: Sequence[Episode], collector: Collector, tokenizer: Any) -> list[dict[str, Any]]:
    """For the first rank, which alone writes them."""
    decode, mesh = cache(lambda prefix: tokenizer.decode(list(prefix.token_ids))), collector.mesh
    records = [
        episode.extras
        | {
            "group": number,
            "prompt": decode(episode.samples[0].prefix),
            "completion": episode.transcript or episode.text,
            "rewards": dict(zip(collector.rewards.names, episode.scores, strict=True)),
            "advantage": episode.advantage,
            "finish_reason": episode.finish_reason,
        }
        for number, group in enumerate(groups_of(episodes))
        for episode in group
        if episode.samples[0].holder == mesh.rank
    ]
    return sorted(mesh.gather_on_main(records), key=lambda record: record["group"])


def kept_replies(own: Sequence[Episode], mesh: Mesh) -> list[list[str]]:
    """The leading prompts' last turns, each followed by its replies."""

    def leading(groups: list[Any], chars: int) -> list[Any]:
        return groups[: bisect(list(accumulate(sum(map(len, texts)) for _, texts in groups)), chars) or 1]

    groups = [
        (g[0].group, [str(g[0].prompt.messages[-1]["content"]), *(e.transcript or e.text for e in g)])
        for g in groups_of(own)
    ]
    gathered = leading(sorted(mesh.gather(leading(groups, KEPT_CHARS))), KEPT_CHARS)
    return [texts for place, (group, texts) in enumerate(gathered) if group == place]


def _known(values: Tensor) -> Tensor:
    return values[~values.isnan()]


def _std(values: Tensor) -> float:
    return values.std().item() if len(values) > 1 else 0.0

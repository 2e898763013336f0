"""From rewards to advantages. NaN means unscored: it stays out of every mean and spread, and gets no advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlft.arguments.objective import ObjectiveArguments

SPREAD_FLOOR = 1e-4


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum [R] of `scores` [R, F], which is NaN where no function scored the episode."""
    return (scores * weights).nansum(-1).masked_fill(scores.isnan().all(-1), torch.nan)


def advantages(
    scores: Tensor, weights: Tensor, groups: Sequence[int], objective: ObjectiveArguments, kl: Tensor | None = None
) -> Tensor:
    """The fp32 advantage [R] of each episode of a rollout. `groups` has their groups' ids, in any order.

    `kl` [R] is each episode's summed old minus reference log-prob. Only `objective.kl_in_advantage` needs it.
    """
    ids, members = torch.tensor(groups).sort(stable=True)
    # A table of groups by members, in which short groups are filled up with an unscored episode.
    table = pad_sequence(members.split(ids.unique(return_counts=True)[1].tolist()), batch_first=True, padding_value=-1)
    scores = pad(scores.double(), (0, 0, 0, 1), value=torch.nan)[table]
    values = _of_groups(scores, weights.double(), objective, None if kl is None else kl[table])
    return values.new_empty(len(groups)).index_put_((table[table >= 0],), values[table >= 0]).nan_to_num().float()


def _of_groups(scores: Tensor, weights: Tensor, objective: ObjectiveArguments, kl: Tensor | None) -> Tensor:
    if objective.reward_scaling == "gdpo":
        summed = total_rewards(_center(scores, dim=1) / _spread(scores, dim=1), weights)
        return summed / _spread(summed.flatten(), dim=0)  # a sum of centred terms is centred

    rewards = total_rewards(scores, weights)
    if objective.kl_in_advantage:
        assert kl is not None, "kl_in_reward needs each episode's KL"
        rewards = rewards - objective.beta * kl.to(rewards)
    result = _center(rewards, dim=1)
    spread_of = result if objective.advantage_estimator == "reinforce_plus_plus" else rewards
    if objective.advantage_estimator == "rloo":
        scored = _count(rewards, dim=1)
        result = result * scored / (scored - 1).clamp(min=1)
    if objective.reward_scaling == "group":
        result = result / _spread(spread_of, dim=1)
    elif objective.reward_scaling == "batch":
        result = result / _spread(spread_of.flatten(), dim=0)
    return result


def _count(values: Tensor, dim: int) -> Tensor:
    return (~values.isnan()).sum(dim, keepdim=True)


def _center(values: Tensor, dim: int) -> Tensor:
    # Measured from one of themselves, equal values are exactly 0, whereas their mean can be off by a rounding.
    values = values - values.nanmedian(dim, keepdim=True).values
    return values - values.nanmean(dim, keepdim=True)


def _spread(values: Tensor, dim: int) -> Tensor:
    squares = _center(values, dim).square().nansum(dim, keepdim=True)
    return (squares / (_count(values, dim) - 1).clamp(min=1)).sqrt() + SPREAD_FLOOR

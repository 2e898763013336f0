"""From rewards to advantages. NaN means unscored: it stays out of every mean and spread, and gets no advantage."""

import torch
from torch import Tensor

from rlft.arguments.objective import ObjectiveArguments

SPREAD_FLOOR = 1e-4


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum [R] of `scores` [R, F], which is NaN where no function scored the row."""
    return (scores * weights).nansum(1).masked_fill(scores.isnan().all(1), torch.nan)


def advantages(
    scores: Tensor, weights: Tensor, group_size: int, objective: ObjectiveArguments, kl: Tensor | None = None
) -> Tensor:
    """The fp32 advantage [R] of each row of a generation batch, whose groups are consecutive.

    `kl` [R] is each row's summed old minus reference log-prob. Only `objective.kl_in_advantage` needs it.
    """
    scores, weights = scores.double(), weights.double()
    if objective.reward_scaling == "gdpo":
        groups = scores.unflatten(0, (-1, group_size))
        summed = total_rewards((_center(groups, dim=1) / _spread(groups, dim=1)).flatten(0, 1), weights)
        return (summed / _spread(summed, dim=0)).nan_to_num().float()  # a sum of centred terms is centred

    rewards = total_rewards(scores, weights)
    if objective.kl_in_advantage:
        assert kl is not None, "kl_in_reward needs each row's KL"
        rewards = rewards - objective.beta * kl.to(rewards)
    rewards = rewards.view(-1, group_size)
    result = _center(rewards, dim=1)
    spread_of = result if objective.advantage_estimator == "reinforce_plus_plus" else rewards
    if objective.advantage_estimator == "rloo":
        scored = _count(rewards, dim=1)
        result = result * scored / (scored - 1).clamp(min=1)
    if objective.reward_scaling == "group":
        result = result / _spread(spread_of, dim=1)
    elif objective.reward_scaling == "batch":
        result = result / _spread(spread_of.flatten(), dim=0)
    return result.flatten().nan_to_num().float()


def _count(values: Tensor, dim: int) -> Tensor:
    return (~values.isnan()).sum(dim, keepdim=True)


def _center(values: Tensor, dim: int) -> Tensor:
    # Measured from one of themselves, equal values are exactly 0, whereas their mean can be off by a rounding.
    values = values - values.nanmedian(dim, keepdim=True).values
    return values - values.nanmean(dim, keepdim=True)


def _spread(values: Tensor, dim: int) -> Tensor:
    squares = _center(values, dim).square().nansum(dim, keepdim=True)
    return (squares / (_count(values, dim) - 1).clamp(min=1)).sqrt() + SPREAD_FLOOR

"""Every policy objective, written once. The option check, both devices and the docs read this registry.

The formulas use tensor methods only, so that options can be checked before torch is imported.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from rlft.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from rlft.arguments.objective import ObjectiveArguments

MAX_LOG_RATIO = 20.0  # bounds every log-ratio before it is exponentiated

Normalizer = Literal["row_mean", "row_sum", "micro_batch_tokens", "step_tokens", "max_length"]


@dataclass(frozen=True)
class Rows:
    """Which completion each packed token belongs to."""

    index: Tensor  # [n]
    lengths: Tensor  # [R]

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its completion's entry of `values` [R]."""
        return values.index_select(0, self.index)

    def sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of `values` over its completion."""
        return self.spread(values.new_zeros(len(self.lengths)).index_add_(0, self.index, values))

    def mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its completion."""
        return self.sum(values) / self.spread(self.lengths)


@dataclass(frozen=True)
class Tokens:
    """What an objective sees. Each tensor has one value per token; `logprobs` and `ratio` carry the gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    ratio: Tensor  # policy / old, at the chosen importance_sampling_level
    advantages: Tensor
    rollout_ratio: Tensor | None  # old / sampler, after truncation or masking
    rows: Rows
    metrics: dict[str, Tensor]  # per-token values put here are logged as means


Term = Callable[[Tokens, "ObjectiveArguments"], "Tensor"]


@dataclass(frozen=True)
class Objective:
    """A per-token policy term, and what the rest of rlft must know about it."""

    term: Term
    normalizer: Normalizer
    per_token: bool
    needs_advantage: bool
    applies_rollout_ratio: bool
    options: tuple[str, ...] | None


OBJECTIVES: dict[str, Objective] = {}


def register_objective(
    name: str,
    *,
    normalizer: Normalizer = "step_tokens",
    per_token: bool = False,
    needs_advantage: bool = False,
    applies_rollout_ratio: bool = False,
    options: tuple[str, ...] | None = None,
) -> Callable[[Term], Term]:
    """Make a function `(tokens, options) -> loss per token` available as `--loss_type name`.

    `per_token` promises that it never reads `tokens.rows`, which lets the head cut a row anywhere.
    `needs_advantage` promises no gradient where the advantage is 0, which lets the trainer skip such rows.
    `applies_rollout_ratio` says that it uses `tokens.rollout_ratio` itself, so its result is not multiplied by it.
    `options` names the options that it reads, so that setting another objective's is reported. None means any.
    """
    if normalizer not in get_args(Normalizer):
        raise UserError(f"Objective {name!r}: normalizer {normalizer!r} is not one of {get_args(Normalizer)}.")

    def register(term: Term) -> Term:
        # A plugin that is loaded again replaces its own objectives, but nobody replaces ours.
        if name in OBJECTIVES and OBJECTIVES[name].term.__module__ == __name__:
            raise UserError(f"The objective {name!r} is built in. Register yours under another name.")
        OBJECTIVES[name] = Objective(term, normalizer, per_token, needs_advantage, applies_rollout_ratio, options)
        return term

    return register


_built_in = partial(register_objective, per_token=True, needs_advantage=True)
CLIP_OPTIONS = ("epsilon", "epsilon_high", "delta", "importance_sampling_level")


@_built_in("luspo", normalizer="row_sum", options=CLIP_OPTIONS)
@_built_in("dapo", normalizer="step_tokens", options=CLIP_OPTIONS)
@_built_in("dr_grpo", normalizer="max_length", options=CLIP_OPTIONS)
@_built_in("bnpo", normalizer="micro_batch_tokens", options=CLIP_OPTIONS)
@_built_in("grpo", normalizer="row_mean", options=CLIP_OPTIONS)
def clipped(tokens: Tokens, options: ObjectiveArguments) -> Tensor:
    """PPO's clipped surrogate."""
    ratio, cost = tokens.ratio, -tokens.advantages
    if options.delta is None:  # the clip then only wins outside its range, where it has no gradient to compute
        free, ratio = ratio * cost, ratio.detach()
    else:
        free = ratio.clamp(max=options.delta) * cost
    bounded = ratio.clamp(1 - options.epsilon, 1 + options.upper_epsilon) * cost
    is_clipped = bounded > free
    is_low = is_clipped & (cost > 0)
    tokens.metrics["clip_ratio/low_mean"] = is_low
    tokens.metrics["clip_ratio/high_mean"] = is_clipped ^ is_low
    tokens.metrics["clip_ratio/region_mean"] = is_clipped
    return bounded.where(is_clipped, free)


@_built_in("cispo", options=("epsilon_high", "importance_sampling_level"))
def cispo(tokens: Tokens, options: ObjectiveArguments) -> Tensor:
    """Caps the importance weight instead of the update, so that no token loses its gradient."""
    ratio = tokens.ratio.detach()
    tokens.metrics["cispo_clip_ratio"] = (ratio > options.upper_epsilon) & (tokens.advantages > 0)
    return -ratio.clamp(max=options.upper_epsilon) * tokens.advantages * tokens.logprobs


@_built_in("sapo", normalizer="row_mean", options=("tau_pos", "tau_neg", "importance_sampling_level"))
def sapo(tokens: Tokens, options: ObjectiveArguments) -> Tensor:
    """A smooth gate in place of the clip."""
    tau = _choose(tokens, tokens.advantages > 0, options.tau_pos, options.tau_neg)
    return -4 / tau * (tau * (tokens.ratio - 1)).sigmoid() * tokens.advantages


@_built_in(
    "vespo",
    per_token=False,
    applies_rollout_ratio=True,
    options=("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"),
)
def vespo(tokens: Tokens, options: ObjectiveArguments) -> Tensor:
    """Weights a whole completion by a gamma-shaped function of its importance ratio."""
    floor = math.log(1e-8)
    log_ratio = (tokens.logprobs.detach() - tokens.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    advantages = tokens.advantages
    if tokens.rollout_ratio is not None:
        kept = tokens.rollout_ratio > 0
        log_ratio = (log_ratio + tokens.rollout_ratio.log().clamp(floor, MAX_LOG_RATIO)) * kept
        advantages = advantages * kept
    log_weight = tokens.rows.sum(log_ratio).clamp(floor, MAX_LOG_RATIO)
    positive = tokens.advantages >= 0
    k = _choose(tokens, positive, options.vespo_k_pos, options.vespo_k_neg)
    rate = _choose(tokens, positive, options.vespo_lambda_pos, options.vespo_lambda_neg)
    phi = (k * log_weight - rate * log_weight.expm1()).exp().nan_to_num(posinf=0.0)
    tokens.metrics["vespo/phi_seq_mean"] = phi
    return -phi * advantages * tokens.logprobs


def _choose(tokens: Tokens, condition: Tensor, if_true: float, if_false: float) -> Tensor:
    return tokens.logprobs.new_full(condition.shape, if_false).masked_fill_(condition, if_true)

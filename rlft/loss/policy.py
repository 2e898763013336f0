"""The loss of one packed micro-batch, and the weights that make micro-batches add up to a step."""

import math

import torch
from torch import Tensor

from rlft.arguments.objective import ObjectiveArguments
from rlft.errors import UserError
from rlft.loss.fused import LossOutput, TokenLoss, fused_loss
from rlft.loss.head import Head
from rlft.loss.terms import LossInputs, PolicyTerms
from rlft.objectives import OBJECTIVES


def check_head(objective: ObjectiveArguments, softcap: float | None) -> None:
    if objective.use_liger_loss and softcap is not None:
        raise UserError("--use_liger_loss cannot compute this model's soft-capped logits. Drop --use_liger_loss.")


def policy_loss(
    hidden: Tensor, head: Head, inputs: LossInputs, objective: ObjectiveArguments, temperature: float
) -> LossOutput:
    """The weighted sum of the losses of the tokens with states `hidden` [N, H]. Metrics are sums over them too."""
    check_head(objective, head.softcap)
    terms = PolicyTerms(inputs, objective)
    loss = TokenLoss(terms, inputs.lengths if terms.needs_whole_rows else None, inputs.entropy_weight != 0)
    if not (objective.use_liger_loss and len(hidden)):
        return fused_loss(hidden, head, inputs.targets, temperature, loss)

    from rlft.loss.liger import liger_loss  # Liger is only installed on Linux

    with torch.no_grad():
        output = fused_loss(hidden, head, inputs.targets, temperature, loss)
    return output._replace(loss=liger_loss(hidden, head, terms, output.logprobs, temperature))


def row_weights(
    objective: ObjectiveArguments, lengths: list[int], rows_per_micro_batch: int, max_completion_length: int
) -> list[float]:
    """The weight of each token of each row, for all rows of one optimizer step over all ranks, in order.

    They hold the whole normaliser, so rows can then be split, packed or skipped without changing the gradient.
    """
    rows = len(lengths)
    match OBJECTIVES[objective.loss_type].normalizer:
        case "row_mean":
            divisors = [rows * length for length in lengths]
        case "row_sum":
            divisors = [rows] * rows
        case "max_length":
            divisors = [rows * max_completion_length] * rows
        case "step_tokens":
            divisors = [sum(lengths)] * rows
        case "micro_batch_tokens":
            size = rows_per_micro_batch
            counts = [sum(lengths[start : start + size]) for start in range(0, rows, size)]
            divisors = [counts[row // size] * len(counts) for row in range(rows)]
    return [1 / max(divisor, 1) for divisor in divisors]


def high_entropy_mask(entropy: Tensor, top_quantile: float) -> Tensor:
    """Which tokens are at or above the interpolated 1 - `top_quantile` quantile of `entropy` [N]."""
    if not len(entropy):
        return entropy.bool()
    # No value lies between the two that are interpolated, so the upper one is the threshold.
    rank = math.ceil((1 - top_quantile) * (len(entropy) - 1) - 1e-6)
    # A group's first tokens tie, and rounding, which varies with the layout, must not part them.
    return entropy >= entropy.sort().values[rank] - 1e-5

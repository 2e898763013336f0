"""The whole loss of a token: an objective's policy term, its masks and rollout ratio, then KL and entropy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rlft.arguments.objective import ObjectiveArguments
from rlft.errors import UserError
from rlft.loss.head import Scores
from rlft.objectives import MAX_LOG_RATIO, OBJECTIVES, Rows, Tokens


@dataclass(frozen=True)
class LossInputs:
    """R completions, packed into N tokens that all count."""

    targets: Tensor  # [N]
    lengths: list[int]  # on the host; zeros are allowed
    advantages: Tensor  # [R]
    row_weights: Tensor  # [R], see `row_weights`
    old_logprobs: Tensor | None = None  # [N]; None when the policy has not moved since it sampled
    ref_logprobs: Tensor | None = None  # [N]
    rollout_logprobs: Tensor | None = None  # [N], the sampler's; NaN where it gave none
    entropy_mask: Tensor | None = None  # [N], the tokens that keep their policy term and entropy bonus
    entropy_weight: float = 0.0
    rollout_ratio: Tensor | None = None  # [N], ready-made, in place of the one from `rollout_logprobs`
    teacher_logprobs: Tensor | None = None  # [N]
    teacher_coef: float = 1.0  # of the teacher's minus the old log-prob, in a token's advantage


def on_device(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A list as a tensor, without waiting for the work that the device has queued."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)


class PolicyTerms:
    """Called with the scores of a span of tokens, it gives each one's weighted loss and metrics."""

    def __init__(self, inputs: LossInputs, options: ObjectiveArguments) -> None:
        self.inputs = inputs
        self.options = options
        self.objective = OBJECTIVES[options.loss_type]

    @property
    def needs_whole_rows(self) -> bool:
        options = self.options
        return (
            not self.objective.per_token
            or options.importance_sampling_level != "token"
            or options.off_policy_sequence_mask_delta is not None
            or (self.inputs.rollout_logprobs is not None and "sequence" in (options.rollout_correction or ""))
        )

    @cached_property
    def rows(self) -> Rows:
        targets = self.inputs.targets
        lengths = on_device(self.inputs.lengths, torch.long, targets.device)
        return Rows(torch.repeat_interleave(lengths, output_size=len(targets)), lengths)

    def __call__(self, span: slice, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, options = self.inputs, self.options
        tokens = self.tokens(span, scores.logprobs)
        loss = self.objective.term(tokens, options)
        if any(getattr(value, "shape", None) != scores.logprobs.shape for value in (loss, *tokens.metrics.values())):
            raise UserError(f"The objective {options.loss_type!r} must give one loss per token, and metrics likewise.")
        if options.off_policy_sequence_mask_delta is not None:
            sampled = tokens.old_logprobs if inputs.rollout_logprobs is None else inputs.rollout_logprobs[span]
            drift = tokens.rows.mean((sampled - tokens.logprobs.detach()).nan_to_num())
            loss = loss * ((tokens.advantages >= 0) | (drift <= options.off_policy_sequence_mask_delta))
        if inputs.entropy_mask is not None:
            loss = loss * inputs.entropy_mask[span]
        if tokens.rollout_ratio is not None and not self.objective.applies_rollout_ratio:
            loss = loss * tokens.rollout_ratio
        if options.kl_in_loss:
            tokens.metrics["kl"] = self._kl(span, tokens)
            loss = loss + options.beta * tokens.metrics["kl"]
        loss = loss * tokens.rows.spread(inputs.row_weights)
        if inputs.entropy_weight:
            bonus = scores.entropy if inputs.entropy_mask is None else scores.entropy * inputs.entropy_mask[span]
            loss = loss - inputs.entropy_weight * bonus
        return loss, {**tokens.metrics, "entropy/mean": scores.entropy}

    def tokens(self, span: slice, logprobs: Tensor) -> Tokens:
        inputs, level = self.inputs, self.options.importance_sampling_level
        rows = Rows(self.rows.index[span], self.rows.lengths)
        old = (logprobs if inputs.old_logprobs is None else inputs.old_logprobs[span]).detach().to(logprobs.dtype)
        log_ratio = logprobs - old
        if level == "sequence":
            log_ratio = rows.mean(log_ratio)
        elif level == "sequence_token":
            log_ratio = logprobs - logprobs.detach() + rows.mean(log_ratio.detach())
        metrics: dict[str, Tensor] = {}
        rollout_ratio = None
        if inputs.rollout_ratio is not None:
            rollout_ratio = inputs.rollout_ratio[span]
        elif inputs.rollout_logprobs is not None and self.options.rollout_correction:
            rollout_ratio = self._rollout_ratio((old - inputs.rollout_logprobs[span]).nan_to_num(), rows, metrics)
        advantages = rows.spread(inputs.advantages)
        if inputs.teacher_logprobs is not None:
            gap = inputs.teacher_logprobs[span] - old
            advantages, metrics["teacher_kl"] = advantages + inputs.teacher_coef * gap, _k3(gap)
        return Tokens(logprobs, old, _exp(log_ratio), advantages, rollout_ratio, rows, metrics)

    def _rollout_ratio(self, log_ratio: Tensor, rows: Rows, metrics: dict[str, Tensor]) -> Tensor:
        options = self.options
        level, _, action = str(options.rollout_correction).partition("_")
        if level == "token":
            ratio = judged = _exp(log_ratio)
        elif options.vllm_importance_sampling_mode:
            ratio = judged = _exp(rows.sum(log_ratio))
        else:  # ms-swift judges a row by its geometric mean, and a row that passes the mask keeps its tokens' ratios
            ratio, judged = _exp(log_ratio), _exp(rows.mean(log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)))
        bounded = judged.clamp(options.vllm_importance_sampling_clip_min, options.rollout_importance_sampling_threshold)
        outside = bounded != judged
        ratio = bounded if action == "truncate" else ratio.masked_fill(outside, 0.0)
        metrics["rollout_correction/is_weight_mean"] = ratio
        metrics["rollout_correction/clipped_frac"] = outside
        return ratio

    def _kl(self, span: slice, tokens: Tokens) -> Tensor:
        assert self.inputs.ref_logprobs is not None, "a KL term needs the reference's log-probs"
        kl = _k3(self.inputs.ref_logprobs[span] - tokens.logprobs)
        return kl * _exp(tokens.logprobs - tokens.old_logprobs) if self.options.use_bias_correction_kl else kl


def _k3(log_ratio: Tensor) -> Tensor:
    """Schulman's estimate of the KL divergence."""
    gap = _cap(log_ratio)
    return gap.expm1() - gap


def _cap(log_ratio: Tensor) -> Tensor:
    """A clamp whose backward pass is one kernel instead of three. Small batches are bound by such launches."""
    return torch.nn.functional.hardtanh(log_ratio, -math.inf, MAX_LOG_RATIO)


def _exp(log_ratio: Tensor) -> Tensor:
    return _cap(log_ratio).exp()

"""The fused loss as a module for other trainers. Its positional arguments are in the order of Liger's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed

from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.parsing import parse
from rlft.errors import UserError
from rlft.loss.fused import LossOutput, score_tokens
from rlft.loss.head import Head
from rlft.loss.policy import high_entropy_mask, policy_loss, row_weights
from rlft.loss.terms import LossInputs, on_device
from rlft.objectives import OBJECTIVES

TRAINER_OPTIONS = (
    "advantage_estimator",
    "scale_rewards",
    "kl_in_reward",
    "overlong_filter",
    "mask_truncated_completions",
)


class FusedGRPOLoss(torch.nn.Module):
    """A language model's head and a GRPO-family loss in one, without ever holding the whole logits.

    `options` are those of `rlft rlhf` that shape the loss: `loss_type`, `beta`, `epsilon` and so on.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        max_completion_length: int | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if misplaced := [name for name in options if name in TRAINER_OPTIONS]:
            raise UserError(f"{', '.join(misplaced)}: the loss takes advantages and a mask ready-made. Apply it there.")
        self.options = parse(ObjectiveArguments, options)
        if self.options.loss_type not in OBJECTIVES:
            raise UserError(f"loss_type is one of {', '.join(OBJECTIVES)}, not {self.options.loss_type!r}.")
        self.objective = OBJECTIVES[self.options.loss_type]
        if self.objective.normalizer == "max_length" and not max_completion_length:
            raise UserError(f"loss_type {self.options.loss_type} divides by max_completion_length. Give it.")
        for name, value in ("temperature", temperature), ("logit_scale", logit_scale), ("softcap", softcap):
            if value is not None and not value > 0:
                raise UserError(f"{name} must be above 0, not {value}.")
        self.temperature, self.max_completion_length = temperature, max_completion_length or 0
        self.logit_scale, self.softcap = logit_scale, softcap

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        mask: Tensor | None,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        *,
        lengths: list[int] | None = None,
        vllm_is_ratio: Tensor | None = None,
        sampling_per_token_logps: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
    ) -> LossOutput:
        """Padded: `hidden` is [B, T, H] and per-token tensors are [B, T]. Packed: [N, H] and [N], with `lengths`.

        `hidden[..., t, :]` is the state that predicts `targets[..., t]`. Tokens whose `mask` is 0 cost nothing.
        The result's log-probs and entropy have the shape of `targets`, with 0 where masked. Its metrics are means.
        """
        if self.options.kl_in_loss and ref_per_token_logps is None:
            raise UserError(f"beta is {self.options.beta}, which needs ref_per_token_logps. Give them, or set beta=0.")
        packer = _Packer(hidden, targets, mask, lengths)
        if advantages.shape != (len(packer.lengths),):
            raise UserError(f"advantages has shape {list(advantages.shape)}, but must be [{len(packer.lengths)}].")
        inputs = LossInputs(
            targets=packer.pack(targets),
            lengths=packer.lengths,
            advantages=advantages,
            row_weights=self._row_weights(packer.lengths, num_items_in_batch, hidden.device),
            old_logprobs=packer.pack_optional("old_per_token_logps", old_per_token_logps),
            ref_logprobs=packer.pack_optional("ref_per_token_logps", ref_per_token_logps),
            rollout_logprobs=packer.pack_optional("sampling_per_token_logps", sampling_per_token_logps),
            rollout_ratio=None if vllm_is_ratio is None else self._token_ratios(vllm_is_ratio, packer),
        )
        hidden, head = packer.pack(hidden), Head(weight, bias, self.logit_scale, self.softcap)
        output = policy_loss(hidden, head, self._with_entropy(inputs, hidden, head), self.options, self.temperature)
        metrics = {name: total / max(len(hidden), 1) for name, total in output.metrics.items()}
        return LossOutput(output.loss, packer.unpack(output.logprobs), packer.unpack(output.entropy), metrics)

    def _row_weights(self, lengths: list[int], step_tokens: int | Tensor | None, device: torch.device) -> Tensor:
        if self.objective.normalizer != "step_tokens":
            weights = row_weights(self.options, lengths, max(len(lengths), 1), self.max_completion_length)
            return on_device(weights, torch.float32, device)
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        if isinstance(step_tokens, Tensor):
            count = step_tokens.to(device, torch.float32)
        else:
            count = torch.full((), float(sum(lengths) if step_tokens is None else step_tokens), device=device)
        if step_tokens is None and ranks > 1:
            distributed.all_reduce(count)
        return (ranks / count.clamp(min=ranks)).expand(len(lengths))  # the caller's DDP then averages the ranks

    def _token_ratios(self, ratios: Tensor, packer: "_Packer") -> Tensor:
        rows = len(packer.lengths)
        if ratios.shape == packer.shape or ratios.shape not in ((rows,), (rows, 1)):
            return packer.pack(packer.checked("vllm_is_ratio", ratios)).detach()
        ratios, counts = ratios.detach().flatten().float(), on_device(packer.lengths, torch.long, ratios.device)
        if self.objective.applies_rollout_ratio:  # it multiplies a row's ratios together, and this one counts once
            ratios = ratios ** (1 / counts)
        return ratios.repeat_interleave(counts, output_size=sum(packer.lengths))

    def _with_entropy(self, inputs: LossInputs, hidden: Tensor, head: Head) -> LossInputs:
        mask, kept = None, len(hidden)
        if self.options.top_entropy_quantile < 1:
            entropy = score_tokens(hidden, head, inputs.targets, self.temperature).entropy
            mask = high_entropy_mask(entropy, self.options.top_entropy_quantile)
            kept = int(mask.sum())
        return replace(inputs, entropy_mask=mask, entropy_weight=self.options.entropy_coef / max(kept, 1))


class _Packer:
    """Takes the tokens that count out of the caller's tensors, and puts results back in their places."""

    def __init__(self, hidden: Tensor, targets: Tensor, mask: Tensor | None, lengths: list[int] | None) -> None:
        self.shape = targets.shape
        if hidden.shape[:-1] != self.shape or len(self.shape) != (2 if lengths is None else 1):
            raise UserError(
                f"hidden is {list(hidden.shape)} and targets is {list(self.shape)}. "
                "Give [B, T, H] and [B, T], or [N, H] and [N] with lengths."
            )
        self.lengths = [self.shape[1]] * self.shape[0] if lengths is None else [int(length) for length in lengths]
        if sum(self.lengths) != targets.numel() or min(self.lengths, default=0) < 0:
            raise UserError(f"lengths must be counts that add up to the {targets.numel()} tokens given.")
        self.kept = None
        if mask is not None:
            self.kept = self.checked("mask", mask).flatten().nonzero()[:, 0]
            ends = on_device([0, *self.lengths], torch.long, mask.device).cumsum(0)
            self.lengths = torch.searchsorted(self.kept, ends).diff().tolist()

    def checked(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self.shape:
            raise UserError(f"{name} has shape {list(values.shape)}, but targets has {list(self.shape)}.")
        return values

    def pack(self, values: Tensor) -> Tensor:
        values = values.flatten(0, len(self.shape) - 1)
        return values if self.kept is None else values.index_select(0, self.kept)

    def pack_optional(self, name: str, values: Tensor | None) -> Tensor | None:
        return None if values is None else self.pack(self.checked(name, values).detach())

    def unpack(self, values: Tensor) -> Tensor:
        if self.kept is not None:
            values = values.new_zeros(self.shape.numel()).index_copy_(0, self.kept, values)
        return values.view(self.shape)

"""GRPO, with any of the objectives."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.backend import Backend, Loss, MicroBatch
from rlft.data.episode import Episode, samples_of
from rlft.data.sample import Sample
from rlft.loss import LossInputs, LossOutput, high_entropy_mask, policy_loss, row_weights
from rlft.loss.policy import check_head
from rlft.model.packing import joined, to_device
from rlft.trainer.distillation import mean_divergence
from rlft.trainer.method import Method


class GRPO(Method):
    def __init__(self, args: RLHFArguments, backend: Backend, has_teacher: bool) -> None:
        super().__init__(backend, args.sampling.temperature, args.grpo.max_logprob_gap)
        check_head(args.objective, backend.softcap)
        self.args, self.objective, self.has_teacher = args, args.objective, has_teacher

    def score(self, episodes: Sequence[Episode]) -> dict[str, float]:
        samples = samples_of(episodes)
        if self.args.needs_reference:
            for sample, logprobs in zip(samples, self.scores(samples, "reference").logprobs, strict=True):
                sample.ref_logprobs = logprobs
        if self.has_teacher:
            for sample, logprobs in zip(samples, self.scores(samples, "teacher").logprobs, strict=True):
                sample.teacher_logprobs = logprobs
        if not self.objective.kl_in_advantage:
            return {}
        self.remember_policy(episodes)
        own = [sum((s.old_logprobs - s.ref_logprobs).sum().item() for s in each.samples) for each in episodes]  # type: ignore[operator]
        for episode, kl in zip(episodes, self.mesh.sum(torch.tensor(own, dtype=torch.float64)).tolist(), strict=True):
            episode.kl = kl
        return {"kl": sum(each.kl for each in episodes) / max(1, sum(each.loss_tokens for each in episodes))}

    def weigh(self, episodes: Sequence[Episode]) -> tuple[dict[Sample, Sample], Loss]:
        lengths, args = [episode.loss_tokens for episode in episodes], self.args
        weights = row_weights(self.objective, lengths, args.batch.device_rows, args.sampling.max_completion_length)
        weighted = {
            replace(sample, weight=weight, advantage=episode.advantage): sample
            for episode, weight in zip(episodes, weights, strict=True)
            for sample in episode.samples
            if sample.loss_tokens
        }
        kept = self._mask_by_entropy(list(weighted)) if self.objective.top_entropy_quantile < 1 else sum(lengths)
        if self.objective.needs_advantage and not self.has_teacher:
            # One sample stays in any case, to compare the engine's log-probs with.
            weighted = {each: weighted[each] for each in [s for s in weighted if s.advantage] or list(weighted)[:1]}
        return weighted, Loss(partial(self._loss, self.objective.entropy_coef / max(kept, 1)))

    def measure(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """A teacher's signal descends the reverse KL."""
        return mean_divergence(self.backend, episodes, self.temperature, beta=1.0) if self.has_teacher else {}

    def follow_policy(self, step: int) -> None:
        grpo = self.args.grpo
        if self.args.needs_reference and grpo.sync_ref_model and step % grpo.ref_model_sync_steps == 0:
            self.backend.move_reference(grpo.ref_model_mixup_alpha)

    def _mask_by_entropy(self, samples: list[Sample]) -> int:
        """The quantile is over the whole step. Returns how many tokens reach it."""
        entropies, ends = self.scores(samples).entropies, np.cumsum([0, *(sample.loss_tokens for sample in samples)])
        everyone = torch.zeros(ends[-1])
        for start, own in zip(ends, entropies, strict=False):
            everyone[start : start + len(own)] = torch.from_numpy(own)
        mask = high_entropy_mask(self.mesh.sum(everyone), self.objective.top_entropy_quantile).numpy()
        for sample, start, own in zip(samples, ends, entropies, strict=False):
            sample.entropy_mask = mask[start : start + len(own)]
        return int(mask.sum())

    def _loss(self, entropy_weight: float, batch: MicroBatch) -> LossOutput:
        samples, device = batch.samples, batch.targets.device

        def per_token(name: str) -> Tensor | None:
            """The samples all have it or all lack it."""
            return None if getattr(samples[0], name) is None else joined([getattr(s, name) for s in samples], device)

        inputs = LossInputs(
            targets=batch.targets,
            lengths=[sample.loss_tokens for sample in samples],
            advantages=to_device(torch.tensor([sample.advantage for sample in samples]), device),
            row_weights=to_device(torch.tensor([sample.weight for sample in samples]), device),
            old_logprobs=per_token("old_logprobs"),
            ref_logprobs=per_token("ref_logprobs"),
            rollout_logprobs=per_token("rollout_logprobs"),
            entropy_mask=per_token("entropy_mask"),
            entropy_weight=entropy_weight,
            teacher_logprobs=per_token("teacher_logprobs"),
            teacher_coef=self.args.distillation.coefficient,
        )
        return policy_loss(*batch.states, inputs, self.objective, self.temperature)

"""The gradient of one optimizer step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.micro_batches import Passes
from rlft.backends.transformers.teacher import Teacher
from rlft.loss import Head, LossInputs, LossOutput, high_entropy_mask, policy_loss, row_weights
from rlft.loss.policy import check_head
from rlft.model.packing import to_device
from rlft.model.policy import Reader
from rlft.trainer.rows import Row, joined


@dataclass
class Gradient:
    """What computing a gradient showed. The gradient itself is in the optimizer."""

    norm: float
    metrics: dict[str, float]
    logprobs: dict[Row, Tensor]  # the policy's, for the rows that were not skipped


class Update:
    def __init__(self, args: RLHFArguments, passes: Passes, teacher: Teacher | None) -> None:
        check_head(args.objective, passes.policy.output_layer.softcap)
        self.args, self.objective, self.passes = args, args.objective, passes
        self.optimizer, self.mesh = passes.optimizer, passes.mesh
        self.needs_advantage = args.objective.needs_advantage and teacher is None

    def compute_gradient(self, rows: Sequence[Row], meanwhile: Callable[[], None] = lambda: None) -> Gradient:
        """`rows` is the whole step, the same on every rank. The host does `meanwhile` as the GPU ends its passes."""
        weighted, entropy_weight = self._weigh(rows)
        originals = dict(zip(weighted, rows, strict=True))
        weighted = [row for row in weighted if row.loss_tokens]
        if self.needs_advantage:
            # One row stays in any case, to compare the engine's log-probs with.
            weighted = [row for row in weighted if row.advantage] or weighted[:1]
        while True:
            outputs = self.passes.run(weighted, partial(self._learn, entropy_weight), training=True)
            meanwhile()
            norm = self.optimizer.finish_gradient()
            if math.isfinite(norm) or not self.optimizer.lower_loss_scale():
                break
        results = [(part, output.logprobs.detach()[None]) for part, output in outputs]
        scores = self.passes.collect(weighted, results, width=1)
        metrics = self._metrics([output for _, output in outputs], sum(row.loss_tokens for row in weighted))
        return Gradient(norm, metrics, {originals[row]: score[0] for row, score in zip(weighted, scores, strict=True)})

    def _weigh(self, rows: Sequence[Row]) -> tuple[list[Row], float]:
        """Fix everything that depends on the whole step, so that each row can then be computed anywhere."""
        lengths = [row.loss_tokens for row in rows]
        weights = row_weights(
            self.objective, lengths, self.args.batch.device_rows, self.args.sampling.max_completion_length
        )
        weighted = [replace(row, weight=weight) for row, weight in zip(rows, weights, strict=True)]
        kept = sum(lengths)
        if self.objective.top_entropy_quantile < 1 and kept:
            _, entropies = self.passes.score(weighted, self.args.sampling.temperature)
            masks = high_entropy_mask(torch.cat(entropies), self.objective.top_entropy_quantile).split(lengths)
            weighted = [replace(row, entropy_mask=mask) for row, mask in zip(weighted, masks, strict=True)]
            kept = int(torch.cat(masks).sum())
        return weighted, self.objective.entropy_coef / max(kept, 1)

    def _learn(
        self, entropy_weight: float, passes: list[list[Row]], idle: list[list[Row]], checkpointing: bool
    ) -> list[tuple[list[Row], LossOutput]]:
        self.optimizer.zero_grad()
        learn = partial(
            self.passes.policy.learn,
            loss_scale=self.optimizer.loss_scale,
            checkpointing=checkpointing,
            sums=self.optimizer.sums,
        )
        outputs = [(part, learn(part, self._loss_of(part, entropy_weight))) for part in passes]
        for part in idle:
            learn(part, self._loss_of(part, entropy_weight), loss_scale=0.0)
        return outputs

    def _loss_of(self, rows: list[Row], entropy_weight: float) -> Reader[LossOutput]:
        """Called just before the pass over `rows`."""
        return partial(self._loss, rows, entropy_weight)

    def _loss(self, rows: list[Row], entropy_weight: float, hidden: Tensor, head: Head, targets: Tensor) -> LossOutput:
        device = self.mesh.device
        inputs = LossInputs(
            targets=targets,
            lengths=[row.loss_tokens for row in rows],
            advantages=to_device(torch.tensor([row.advantage for row in rows]), device),
            row_weights=to_device(torch.tensor([row.weight for row in rows]), device),
            old_logprobs=joined(rows, "old_logprobs", device),
            ref_logprobs=joined(rows, "ref_logprobs", device),
            rollout_logprobs=joined(rows, "rollout_logprobs", device),
            entropy_mask=joined(rows, "entropy_mask", device),
            entropy_weight=entropy_weight,
            teacher_logprobs=joined(rows, "teacher_logprobs", device),
            teacher_coef=self.args.distillation.coefficient,
        )
        return policy_loss(hidden, head, inputs, self.objective, self.args.sampling.temperature)

    def _metrics(self, outputs: list[LossOutput], tokens: int) -> dict[str, float]:
        """The loss, and means over the tokens that were computed."""
        local = [{"loss": output.loss.item(), **{k: v.item() for k, v in output.metrics.items()}} for output in outputs]
        sums: dict[str, float] = defaultdict(float, loss=0.0)
        for entry in self.mesh.gather(local):
            for name, value in entry.items():
                sums[name] += value
        return {name: value if name == "loss" else value / tokens for name, value in sums.items()}

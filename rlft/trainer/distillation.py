"""The gradient of one GKD step: the mean divergence from the teacher over the step's tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.teacher import Teacher
from rlft.loss import Head, LossOutput
from rlft.loss.fused import TokenLoss, fused_loss
from rlft.model.packing import to_device
from rlft.model.policy import Reader
from rlft.trainer.rows import Row
from rlft.trainer.update import Update


class Distillation(Update):
    def __init__(self, args: RLHFArguments, teacher: Teacher) -> None:
        super().__init__(args, teacher.with_student, teacher)
        self.teacher = teacher

    def _weigh(self, rows: Sequence[Row]) -> tuple[list[Row], float]:
        weight = 1 / max(1, sum(row.loss_tokens for row in rows))
        return [replace(row, weight=weight) for row in rows], 0.0

    def _loss_of(self, rows: list[Row], _entropy_weight: float) -> Reader[LossOutput]:
        weight, alpha = rows[0].weight, self.args.distillation.sft_alpha
        divergence = self.teacher.divergence_of(rows, weight)
        is_written = torch.cat([torch.full((row.loss_tokens,), row.rollout_logprobs is None) for row in rows])
        if not (alpha and is_written.any()):
            return divergence
        written = to_device(is_written.nonzero()[:, 0], self.mesh.device)
        cross_entropy = TokenLoss(lambda _, scores: (-alpha * weight * scores.logprobs, {}))

        def loss(hidden: Tensor, head: Head, targets: Tensor) -> LossOutput:
            output = divergence(hidden, head, targets)
            supervised = fused_loss(hidden[written], head, targets[written], 1.0, cross_entropy)
            return output._replace(loss=output.loss + supervised.loss)

        return loss

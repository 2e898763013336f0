"""The divergence over one chunk of tokens in plain torch."""

import torch
from torch import Tensor
from torch.linalg import vecdot

from rlft.loss.head import TorchSoftmax


class TorchDivergence:
    """Works on every device, in the dtype of its inputs."""

    def __init__(self, student: TorchSoftmax, teacher: TorchSoftmax, beta: float, weight: float) -> None:
        self.student, self.teacher, self.beta = student, teacher, beta
        self.gain = weight * student.head.scale / student.temperature

    @property
    def chunk_tokens(self) -> int:
        return max(1, self.student.chunk_tokens // 2)

    def compare(self, own: Tensor, other: Tensor, targets: Tensor, scores: Tensor, learns: bool) -> Tensor | None:
        """From both models' `hidden @ weight.T + bias` [n, V], return the weighted gradient for the student's.

        `scores` [n, 3] gets each token's divergence, and the student's log-prob and entropy.
        """
        logits, slope = self.student.logits(own)
        log_p, log_v = logits.log_softmax(1), self.teacher.logits(other)[0].log_softmax(1)
        p, v, beta = log_p.exp(), log_v.exp(), self.beta
        scores[:, 1], scores[:, 2] = log_p.gather(1, targets[:, None])[:, 0], -vecdot(p, log_p)
        if beta == 0:
            scores[:, 0] = vecdot(v, log_v.sub_(log_p))
            gradient = p.sub_(v)
        else:
            log_m = log_v if beta == 1 else p.lerp(v, beta).clamp_(min=torch.finfo(p.dtype).tiny).log_()
            pull = log_p.sub_(log_m).mul_(1 if beta == 1 else 1 - beta)  # the derivative with respect to p
            mean_pull = vecdot(p, pull)
            scores[:, 0] = mean_pull if beta == 1 else mean_pull + beta * vecdot(v, log_v.sub_(log_m))
            gradient = pull.sub_(mean_pull[:, None]).mul_(p)
        return gradient.mul_(self.gain if slope is None else slope * self.gain) if learns else None

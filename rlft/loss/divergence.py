"""GKD's divergence between a student and a teacher, which holds one chunk of each model's logits at a time.

With p the student's softmax, v the teacher's and m = beta v + (1 - beta) p, it is KL(v, p) at beta 0, KL(p, v) at
beta 1, and beta KL(v, m) + (1 - beta) KL(p, m) between them (arXiv 2306.13649).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlft.errors import UserError
from rlft.loss.fused import LossOutput, launching, prepare_operands
from rlft.loss.gradients import Gradients, spans
from rlft.loss.head import Head, TorchSoftmax
from rlft.loss.torch_divergence import TorchDivergence

MIN_BIAS = -1e5  # stands in for the -inf that rules a token out


class States(NamedTuple):
    """All that is needed for a model's distribution at N tokens."""

    hidden: Tensor  # [N, H]
    head: Head


def divergence_loss(
    student: States, teacher: States, targets: Tensor, temperature: float, beta: float, weight: float = 1.0
) -> LossOutput:
    """`weight` times the sum of the tokens' divergences. The teacher gets no gradient.

    The log-probs of `targets` and the entropies are the student's, and the metrics are unweighted sums.
    """
    if (own := len(student.head.weight)) != (other := len(teacher.head.weight)):
        raise UserError(f"The student's head has {own} tokens and the teacher's {other}. They must be the same.")
    # The gradient is formed before the loss scale is known, and fp16 could not hold it.
    backend = "torch" if student.head.weight.dtype == torch.float16 else student.head.backend
    hidden, targets, softmax = prepare_operands(
        student.hidden, replace(student.head, backend=backend), targets, temperature
    )
    with torch.no_grad():
        head = replace(teacher.head, weight=teacher.head.weight.to(hidden.dtype), backend=backend)
        teacher_hidden, _, teacher_softmax = prepare_operands(teacher.hidden, head, targets, temperature)
    kind = TorchDivergence
    if type(softmax) is not TorchSoftmax:
        from rlft.loss.triton_divergence import TritonDivergence  # Triton is only installed on Linux

        kind = TritonDivergence
    leaves = hidden, softmax.head.weight, softmax.head.bias
    wanted = tuple(torch.is_grad_enabled() and leaf is not None and leaf.requires_grad for leaf in leaves)
    with launching(hidden):
        with torch.no_grad():
            gradients = Gradients(softmax, hidden, wanted) if any(wanted) else None
            divergence = kind(softmax, teacher_softmax, beta, weight)
            scores = _sweep(divergence, hidden, teacher_hidden, targets, gradients)
        total, _, entropy = scores.sum(0)
        loss = _WithGradients.apply(*leaves, total * weight, gradients)
    return LossOutput(loss, scores[:, 1], scores[:, 2], {"divergence": total, "entropy/mean": entropy})


def _sweep(
    divergence: TorchDivergence, hidden: Tensor, teacher_hidden: Tensor, targets: Tensor, gradients: Gradients | None
) -> Tensor:
    scores = hidden.new_empty(len(hidden), 3, dtype=torch.promote_types(hidden.dtype, torch.float32))
    for span in spans(0, len(hidden), divergence.chunk_tokens):
        own = _products(hidden[span], divergence.student.head)
        other = _products(teacher_hidden[span], divergence.teacher.head)
        logit_grads = divergence.compare(own, other, targets[span], scores[span], gradients is not None)
        if gradients is not None and logit_grads is not None:
            gradients.add_to_hidden(span, logit_grads)
            gradients.add_to_head(span, logit_grads, hidden[span])
        del own, other, logit_grads  # frees this chunk for the next
    return scores


def _products(hidden: Tensor, head: Head) -> Tensor:
    """Never rounded to half precision, which would hide a small difference between the models."""
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    if hidden.is_cuda and hidden.dtype != dtype:
        products = torch.mm(hidden, head.weight.T, out_dtype=dtype)
    else:
        products = hidden.to(dtype) @ head.weight.T.to(dtype)
    return products if head.bias is None else products.add_(head.bias.clamp(min=MIN_BIAS))


class _WithGradients(torch.autograd.Function):
    """Ties a loss to its gradients with respect to the hidden states, weight and bias, which are already known."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *_, loss, ctx.gradients = inputs
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # handed over for good, so that autograd need not copy them
        assert gradients is not None, "the divergence can be differentiated only once"
        gradients.scale(upstream, upstream)
        return gradients.hidden, gradients.weight, gradients.bias, None, None

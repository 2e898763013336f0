"""The head and any loss of its log-probs as one autograd node, which holds one chunk of logits at a time.

It knows nothing of objectives: autograd turns the loss into one weight per token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlft.errors import UserError
from rlft.hardware import runs_triton
from rlft.loss.gradients import Gradients, spans
from rlft.loss.head import Head, Scores, TorchSoftmax


class LossOutput(NamedTuple):
    """Only `loss` carries a gradient."""

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor
    metrics: dict[str, Tensor]


@dataclass(frozen=True)
class TokenLoss:
    """A loss that is a sum over tokens."""

    # The scores of a span of tokens -> each one's weighted loss, and per-token values to be summed as metrics.
    terms: Callable[[slice, Scores], tuple[Tensor, dict[str, Tensor]]]
    # Lengths of the consecutive runs of tokens that `terms` must be given whole, if there are such.
    whole_runs: list[int] | None = None
    reads_entropy: bool = False
    reports_accuracy: bool = False  # adds a metric: the targets that are the likeliest token. It needs no `whole_runs`


@torch.no_grad()
def score_tokens(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> Scores:
    """The fp32 log-probs [N] of `targets` and entropies [N] for `hidden` [N, H], exactly as the loss computes them."""
    hidden, targets, softmax = prepare_operands(hidden, head, targets, temperature)
    with launching(hidden):
        return _score(softmax, hidden, targets)


def fused_loss(hidden: Tensor, head: Head, targets: Tensor, temperature: float, loss: TokenLoss) -> LossOutput:
    """The sum of `loss` over the tokens, differentiable with respect to `hidden` and the head's weight and bias."""
    hidden, targets, softmax = prepare_operands(hidden, head, targets, temperature)
    softmax.beaten = [] if loss.reports_accuracy else None
    with launching(hidden):
        if torch.is_grad_enabled():
            output = LossOutput(
                *_FusedLoss.apply(hidden, softmax.head.weight, softmax.head.bias, targets, softmax, loss)
            )
        else:
            scores = _score(softmax, hidden, targets)
            total, metrics = _totals(*loss.terms(slice(0, len(targets)), scores))
            output = LossOutput(total, *scores, metrics)
    if softmax.beaten:
        output.metrics["mean_token_accuracy"] = (_cat(softmax.beaten) == 0).sum()
    return output


def prepare_operands(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor, TorchSoftmax]:
    """Choose the back end, and bring the operands to the dtype and layout that it multiplies in."""
    device, (vocab, width) = hidden.device, head.weight.shape
    bias_fits = head.bias is None or head.bias.shape == (vocab,)
    if targets.dim() != 1 or hidden.shape != (len(targets), width) or not bias_fits:  # a kernel would read past them
        operands = {"hidden": hidden, "targets": targets, "weight": head.weight, "bias": head.bias}
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in operands.items() if value is not None)
        raise UserError(f"The head needs hidden [N, H], targets [N], weight [V, H] and bias [V], but got {shapes}.")
    if _uses_triton(head, device):
        from rlft.loss.triton_softmax import TritonSoftmax  # Triton is only installed on Linux

        backend: type[TorchSoftmax] = TritonSoftmax
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else head.weight.dtype
    else:
        backend, dtype = TorchSoftmax, torch.promote_types(head.weight.dtype, torch.float32)
    bias = None if head.bias is None else head.bias.to(torch.promote_types(dtype, torch.float32)).contiguous()
    head = replace(head, weight=_aligned(head.weight, dtype), bias=bias)
    return _aligned(hidden, dtype), targets.long().contiguous(), backend(head, temperature)


def _uses_triton(head: Head, device: torch.device) -> bool:
    if head.backend != "auto":
        return head.backend == "triton"
    return runs_triton(device) and head.weight.dtype != torch.float64


def _aligned(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    matrix = matrix.to(dtype).contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


@contextmanager
def launching(hidden: Tensor) -> Iterator[None]:
    """Triton launches on the current device, and autocast must not round what is meant to be fp32."""
    with torch.cuda.device_of(hidden), torch.autocast(hidden.device.type, enabled=False):
        yield


def _whole_spans(runs: list[int], limit: int) -> list[slice]:
    """As many runs at a time as fit the limit. A run that exceeds it is alone."""
    cuts = [0]
    for start, stop in pairwise(accumulate(filter(None, runs), initial=0)):
        if stop - cuts[-1] > limit and start:
            cuts.append(start)
    return [slice(start, stop) for start, stop in pairwise([*cuts, sum(runs)])]


def _cat(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def _join(parts: list[Scores]) -> Scores:
    return Scores(*map(_cat, zip(*parts, strict=True)))


def _score(softmax: TorchSoftmax, hidden: Tensor, targets: Tensor) -> Scores:
    if not len(targets):
        return Scores(*(hidden.new_zeros(0, dtype=torch.float32) for _ in Scores._fields))
    return _join([softmax.score(hidden[s], targets[s]) for s in spans(0, len(targets), softmax.chunk_tokens)])


def _totals(terms: Tensor, metrics: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    sums = torch.stack(list(metrics.values())).sum(1, dtype=terms.dtype) if metrics else ()
    return terms.sum(), dict(zip(metrics, sums, strict=True))


class _LossOverSpans:
    """Runs a loss over consecutive spans, and keeps its gradients with respect to their scores."""

    def __init__(self, loss: TokenLoss) -> None:
        self.loss = loss
        self.terms: list[Tensor] = []
        self.metrics: list[dict[str, Tensor]] = []
        self.grads: list[Scores] = []

    def add(self, span: slice, scores: Scores) -> Scores:
        leaves = Scores(*(values.detach().requires_grad_() for values in scores))
        with torch.enable_grad():
            terms, metrics = self.loss.terms(span, leaves)
        self.terms.append(terms)
        self.metrics.append(metrics)
        with torch.autograd.set_multithreading_enabled(False):  # waking the device's thread takes longer than the work
            grads = torch.autograd.grad(terms, leaves, torch.ones_like(terms), materialize_grads=True)
        self.grads.append(Scores(*grads))
        return self.grads[-1]

    def totals(self) -> tuple[Tensor, dict[str, Tensor]]:
        metrics = {name: _cat([part[name] for part in self.metrics]) for name in self.metrics[0]}
        return _totals(_cat(self.terms), metrics)


def _single_pass(
    hidden: Tensor, targets: Tensor, gradients: Gradients, evaluation: _LossOverSpans
) -> tuple[Scores, Tensor]:
    """Form each chunk's gradients while its logits are at hand. Returns the scores and the factors of their slopes.

    A hidden state's gradient can be weighted later. The head's is a sum over tokens, and needs their weights now.
    """
    softmax, runs, limit = gradients.softmax, evaluation.loss.whole_runs, gradients.softmax.chunk_tokens
    trains_head = gradients.weight is not None or gradients.bias is not None
    parts, factors = [], []
    for whole in _whole_spans(runs, limit) if trains_head and runs else spans(0, len(hidden), limit):
        chunks, weights = spans(whole.start, whole.stop, limit), []
        if len(chunks) > 1:  # a run that is longer than a chunk must be scored before any of its weights is known
            weights = list(evaluation.add(whole, _score(softmax, hidden[whole], targets[whole])).logprobs.split(limit))
        for span in chunks:
            scores, slope = softmax.score_with_slope(hidden[span], targets[span])
            gradients.add_to_hidden(span, slope.direction)  # keeps the device busy while the host runs the loss
            if trains_head:
                weight = weights.pop(0) if weights else evaluation.add(span, scores).logprobs
                gradients.add_to_head(span, slope.direction, hidden[span], weight * slope.factor)
            parts.append(scores)
            factors.append(slope.factor)
            del slope  # frees this chunk's logits for the next
    return _join(parts), _cat(factors)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: TorchSoftmax,
        loss: TokenLoss,
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        evaluation = _LossOverSpans(loss)
        ctx.softmax, ctx.ready = softmax, None
        # The entropy's gradient is no multiple of the log-prob's, and fp16 must wait for the loss scale.
        if loss.reads_entropy or hidden.dtype == torch.float16 or not (len(hidden) and any(ctx.needs_input_grad)):
            scores = _score(softmax, hidden, targets)
        else:
            gradients = Gradients(softmax, hidden, ctx.needs_input_grad)
            scores, factor = _single_pass(hidden, targets, gradients, evaluation)
            ctx.ready = gradients, factor
        if not evaluation.grads:
            evaluation.add(slice(0, len(targets)), scores)
        ctx.save_for_backward(hidden, weight, bias, targets, *scores, *_join(evaluation.grads))
        ctx.mark_non_differentiable(*scores)
        ctx.set_materialize_grads(False)
        total, metrics = evaluation.totals()
        return total, *scores, metrics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        hidden, _weight, _bias, targets, logprobs, entropy, logprob_grads, entropy_grads = ctx.saved_tensors
        softmax = ctx.softmax
        if ctx.ready is not None:
            # Handed over for good, so that autograd need not copy them. A second backward pass recomputes.
            (gradients, factor), ctx.ready = ctx.ready, None
            gradients.scale(logprob_grads * factor * upstream, upstream)
        else:
            gradients = Gradients(softmax, hidden, ctx.needs_input_grad)
            with launching(hidden):
                for span in spans(0, len(targets), softmax.chunk_tokens):
                    scores = Scores(logprobs[span], entropy[span])
                    grads = Scores(logprob_grads[span] * upstream, entropy_grads[span] * upstream)
                    logit_grads = softmax.gradient(hidden[span], targets[span], scores, grads)
                    gradients.add_to_hidden(span, logit_grads)
                    gradients.add_to_head(span, logit_grads, hidden[span])
                    del logit_grads
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None

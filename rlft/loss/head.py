"""The output layer of a language model, and its softmax over one chunk of tokens in plain torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

CHUNK_LOGITS = 2**25


@dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap), or without the cap if it is None."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None  # [V]
    scale: float = 1.0
    softcap: float | None = None
    backend: Literal["auto", "triton", "torch"] = "auto"


class Scores(NamedTuple):
    """Each target's log-prob and each distribution's entropy, or a loss's gradients with respect to them."""

    logprobs: Tensor  # [n]
    entropy: Tensor  # [n]


class Slope(NamedTuple):
    """The gradient of each log-prob with respect to its row of `hidden @ weight.T + bias`: factor * direction."""

    direction: Tensor  # [n, V]
    factor: Tensor  # [n]


class TorchSoftmax:
    """Works on every device, in the dtype of its inputs. `TritonSoftmax` has a faster form of each method."""

    def __init__(self, head: Head, temperature: float) -> None:
        self.head = head
        self.temperature = temperature
        self.beaten: list[Tensor] | None = None  # if a list, it gets whether each scored target has a likelier token

    @property
    def chunk_tokens(self) -> int:
        """The most tokens that one call may be given."""
        return max(1, CHUNK_LOGITS // len(self.head.weight))

    def score(self, hidden: Tensor, targets: Tensor) -> Scores:
        return self._softmax(hidden, targets)[0]

    def score_with_slope(self, hidden: Tensor, targets: Tensor) -> tuple[Scores, Slope]:
        scores, probs, _, cap_slope = self._softmax(hidden, targets)
        direction = probs.scatter_(1, targets[:, None], scores.logprobs.expm1()[:, None])
        if cap_slope is not None:
            direction *= cap_slope
        return scores, Slope(direction, torch.full_like(scores.logprobs, -self.head.scale / self.temperature))

    def gradient(self, hidden: Tensor, targets: Tensor, scores: Scores, grads: Scores) -> Tensor:
        """A loss's gradient [n, V] with respect to `hidden @ weight.T + bias`, from its gradients for `scores`."""
        _, probs, all_logprobs, cap_slope = self._softmax(hidden, targets)
        probs.scatter_(1, targets[:, None], scores.logprobs.exp()[:, None])
        through_entropy = all_logprobs.add_(scores.entropy[:, None]).mul_(probs).mul_(grads.entropy[:, None])
        probs.scatter_(1, targets[:, None], scores.logprobs.expm1()[:, None])
        result = through_entropy.addcmul_(probs, grads.logprobs[:, None]).mul_(-self.head.scale / self.temperature)
        return result if cap_slope is None else result.mul_(cap_slope)

    def multiply(self, logit_grads: Tensor, weight: Tensor, out: Tensor) -> None:
        torch.mm(logit_grads, weight, out=out)

    def scale_rows(self, matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        """Multiply each row by its own factor, or all by a scalar one. `out` may be `matrix`."""
        return torch.mul(matrix, factor.reshape(-1, 1), out=out)

    def logits(self, products: Tensor) -> tuple[Tensor, Tensor | None]:
        """Turn `hidden @ weight.T + bias` into logits over the temperature, in place. Also gives the cap's slope."""
        head = self.head
        if head.softcap is None:
            return products.mul_(head.scale / self.temperature), None
        cap_slope = 1 - products.mul_(head.scale / head.softcap).tanh_().square()
        return products.mul_(head.softcap / self.temperature), cap_slope

    def _softmax(self, hidden: Tensor, targets: Tensor) -> tuple[Scores, Tensor, Tensor, Tensor | None]:
        """The scores, then [n, V] each: probabilities with the target's zeroed, log-probs, the soft cap's slope."""
        head, column = self.head, targets[:, None]
        logits, cap_slope = self.logits(torch.nn.functional.linear(hidden, head.weight, head.bias))
        # A bias of -inf rules a token out, and must not give 0 * inf in the entropy.
        all_logprobs = torch.log_softmax(logits.clamp_(min=-1e30), 1)
        probs = torch.exp(all_logprobs, out=logits)
        entropy = -torch.einsum("nv,nv->n", probs, all_logprobs)
        # A nearly certain target's log-prob, and so its gradient, is only exact from the sum of the others.
        others = probs.scatter_(1, column, 0.0).sum(1)
        logprobs = torch.where(others < 0.5, torch.log1p(-others), all_logprobs.gather(1, column)[:, 0])
        if self.beaten is not None:
            self.beaten.append(all_logprobs.argmax(1) != targets)
        return Scores(logprobs, entropy), probs, all_logprobs, cap_slope

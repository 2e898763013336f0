"""The head's two backward products, chunk by chunk."""

import torch
from torch import Tensor

from rlft.loss.head import TorchSoftmax


def spans(start: int, stop: int, limit: int) -> list[slice]:
    return [slice(first, min(first + limit, stop)) for first in range(start, stop, limit)]


class Gradients:
    """The gradients of the hidden states, weight and bias. Those not wanted are None. Chunks must come in order.

    The weight's has the weight's dtype, and is rounded once per chunk as accumulating micro-batches would round it.
    An fp32 copy of a large head would alone take several times the workspace.
    """

    def __init__(self, softmax: TorchSoftmax, hidden: Tensor, wanted: tuple[bool, ...]) -> None:
        self.softmax = softmax
        head = softmax.head
        self.hidden = torch.empty_like(hidden) if wanted[0] else None
        self.weight = (torch.empty_like if len(hidden) else torch.zeros_like)(head.weight) if wanted[1] else None
        self.bias = torch.zeros_like(head.bias) if head.bias is not None and wanted[2] else None
        # cuBLAS is several times slower on odd sizes, so the last few entries of such a vocabulary go apart.
        self.blocks = spans(0, len(head.weight), max(len(head.weight) // 32, 1) * 32)

    def add_to_hidden(self, span: slice, logit_grads: Tensor) -> None:
        if self.hidden is None:
            return
        weight, result = self.softmax.head.weight, self.hidden[span]
        first, *others = self.blocks
        self.softmax.multiply(logit_grads[:, first], weight[first], out=result)
        for block in others:
            result.addmm_(logit_grads[:, block], weight[block])

    def add_to_head(self, span: slice, logit_grads: Tensor, hidden: Tensor, factor: Tensor | None = None) -> None:
        """Add the share of `factor[:, None] * logit_grads`, a matrix that is too large to be worth forming."""
        if self.weight is not None:
            if factor is not None:
                hidden = self.softmax.scale_rows(hidden, factor, out=torch.empty_like(hidden))
            for block in self.blocks:
                self.weight[block].addmm_(logit_grads[:, block].T, hidden, beta=1 if span.start else 0)
        if self.bias is not None:
            self.bias += (hidden.new_ones(len(hidden)) if factor is None else factor.to(hidden.dtype)) @ logit_grads

    def scale(self, token_factor: Tensor, head_factor: Tensor) -> None:
        for matrix, factor in (self.hidden, token_factor), (self.weight, head_factor):
            if matrix is not None:
                self.softmax.scale_rows(matrix, factor, out=matrix)
        if self.bias is not None:
            self.bias *= head_factor

"""A mixture of SwiGLU experts with few trips through the copies of each token.

transformers' own forward weights the experts' wide outputs, and its indexing has a backward pass that sorts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def mix_experts(
    experts: Any, swiglu: Callable[[Tensor], Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`hidden` is [tokens, width]. `chosen` and `weights` are [tokens, experts per token]."""
    owners, order = chosen.flatten().sort(stable=True)
    everyone = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)
    sources, copies = order // chosen.shape[1], order.argsort().view_as(chosen)
    inner = swiglu(grouped_mm(_Spread.apply(hidden, sources, copies), experts.gate_up_proj.mT, offs=ends))
    inner = inner * weights.flatten().index_select(0, order)[:, None].to(inner.dtype)
    return _Collect.apply(grouped_mm(inner, experts.down_proj.mT, offs=ends), sources, copies)


class _Spread(torch.autograd.Function):
    """Copy each token for each of its experts. `sources` [copies] and `copies` [tokens, k] point at each other."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(sources, copies)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Collect.apply(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """Sum each token's copies, which is the transpose of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(sources, copies)
        return rows.index_select(0, copies.flatten()).unflatten(0, copies.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Spread.apply(gradient, *ctx.saved_tensors), None, None

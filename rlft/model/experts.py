"""A mixture of gated experts with few trips through the copies of each token.

transformers' own forward weights the experts' wide outputs, and its indexing has a backward pass that sorts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from rlft.hardware import gpu_generation
from rlft.model.kernels.expert_gate import gate_experts


def mix_experts(experts: Any, activation: str, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`hidden` is [tokens, width]. `chosen` and `weights` are [tokens, experts per token]."""
    owners, order = chosen.flatten().sort(stable=True)
    everyone = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)
    sources, copies = order // chosen.shape[1], order.argsort().view_as(chosen)
    gate_up, down = (each if experts.is_transposed else each.mT for each in (experts.gate_up_proj, experts.down_proj))
    joined = _product(_Spread.apply(hidden, sources, copies), gate_up, ends)
    inner = gate_experts(experts, activation, joined, owners, weights.flatten().index_select(0, order))
    mixed = _Collect.apply(_product(inner, down, ends), sources, copies)
    if not experts.has_bias:
        return mixed
    shares = hidden.new_zeros(len(hidden), experts.num_experts).scatter(1, chosen, weights.to(hidden.dtype))
    return mixed.addmm(shares, experts.down_proj_bias)


def _product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """On Blackwell, torch can give a gradient of stale values to an expert without tokens (its issue 172439)."""
    if gpu_generation(rows.device) >= 10 and matrices.requires_grad and torch.is_grad_enabled():
        idle, matrices = ends.diff(prepend=ends.new_zeros(1)) == 0, matrices.view_as(matrices)
        matrices.register_hook(lambda gradient: gradient.masked_fill_(idle[:, None, None], 0))
    return grouped_mm(rows, matrices, offs=ends)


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

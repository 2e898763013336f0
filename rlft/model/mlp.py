"""A gated MLP as one autograd node. It keeps two of its three wide activations, and so allows larger passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlft.model.kernels import gate as gating
from rlft.model.linear import Maker, Product, as_rows, call, shaped_like, shared_backward


def gated_mlp(makers: Sequence[Maker], activation: str, inputs: Tensor) -> Tensor:
    """`makers` are those of the gate, up and down layers."""
    return call(_GatedMLP, makers, inputs, activation)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: list[Product], settings: tuple[str], inputs: Tensor, *_: Any) -> Tensor:
        ctx.products, (ctx.activation,) = products, settings
        (gate, gate_kept), (up, up_kept) = (product.forward(as_rows(inputs)) for product in products[:2])
        outputs, down_kept = products[2].forward(gating.forward(gate, up, ctx.activation))
        ctx.save_for_backward(inputs, gate, up, gate_kept, up_kept, down_kept)
        return shaped_like(inputs, outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*widening, down), (inputs, gate, up, *kept, down_kept) = ctx.products, ctx.saved_tensors
        rows = as_rows(gradient)
        *gradients, inner = gating.backward(gate, up, down.input_gradient(rows), ctx.activation)
        down_gradients = down.leaf_gradients(rows, inner, down_kept)
        return None, None, *shared_backward(widening, gradients, inputs, kept), *down_gradients

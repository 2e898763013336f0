"""Linear layers, plain or with LoRA, that make fewer trips through memory than autograd's.

A weight's gradient is added straight to the step's fp32 sum. Autograd would round it to half precision, store it, and
read it again to add it. An adapter's thin products go first, so that the large ones add to them for free.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from rlft.model.overrides import Override

SumOf = Callable[[Tensor], Tensor | None]  # the fp32 tensor that collects a weight's gradient, if it has one now


def fused_linears(model: nn.Module, adapter: str | None, sum_of: SumOf) -> Iterator[Override]:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.requires_grad:
            yield module, "forward", partial(_summing, module, sum_of)
        elif adapter and _is_plain_lora(module, adapter):
            parts = module.base_layer, module.lora_A[adapter], module.lora_B[adapter], module.scaling[adapter]
            yield module, "forward", partial(_adapted, *parts, sum_of)


def _is_plain_lora(module: Any, adapter: str) -> bool:
    plain = type(module) is lora.Linear and type(module.base_layer) is nn.Linear and not module.lora_variant
    return plain and adapter in module.lora_A and module.lora_B[adapter].bias is None


def _summing(module: nn.Linear, sum_of: SumOf, inputs: Tensor) -> Tensor:
    operands, total = (inputs, module.weight, module.bias), sum_of(module.weight)
    return linear(*operands) if total is None else _SummingLinear.apply(*operands, total)


def _adapted(base: nn.Linear, down: nn.Linear, up: nn.Linear, scale: float, sum_of: SumOf, inputs: Tensor) -> Tensor:
    factors = down.weight, up.weight
    return _AdaptedLinear.apply(inputs, *factors, base.weight, base.bias, scale, tuple(map(sum_of, factors)))


def _weight_gradient(gradient: Tensor, inputs: Tensor, total: Tensor | None, scale: float = 1.0) -> Tensor | None:
    """Returns it, or adds it to `total`."""
    if total is None:
        return (gradient.T @ inputs).mul_(scale)
    if inputs.is_cuda and inputs.dtype != total.dtype:
        torch.addmm(total, gradient.T, inputs, alpha=scale, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(gradient.T.float(), inputs.float(), alpha=scale)
    return None


class _SummingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.total = total
        # Not a view, since autograd refuses in-place changes to a view that a custom function returns.
        return linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), total, ctx.total = ctx.saved_tensors, ctx.total, None  # a kept loss must not keep the sum
        rows = gradient.flatten(0, -2)
        _weight_gradient(rows, inputs.flatten(0, -2), total)
        return gradient @ weight, None, rows.sum(0) if ctx.needs_input_grad[2] else None, None


class _AdaptedLinear(torch.autograd.Function):
    """The base layer is frozen."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, scale: float, sums: Any
    ) -> Tensor:
        flat, down, up = inputs.flatten(0, -2), down.to(inputs.dtype), up.to(inputs.dtype)
        thin = linear(flat, down)
        ctx.save_for_backward(flat, thin, down, up, weight)
        ctx.scale, ctx.sums = scale, sums
        output = linear(thin * scale, up, bias).addmm_(flat, weight.T)
        return output.view(*inputs.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (flat, thin, down, up, weight), (down_sum, up_sum), ctx.sums = ctx.saved_tensors, ctx.sums, None
        rows, input_grad = gradient.flatten(0, -2), None
        thin_grad = rows @ up
        if ctx.needs_input_grad[0]:
            input_grad = (thin_grad @ down).addmm_(rows, weight, beta=ctx.scale).view(*gradient.shape[:-1], -1)
        down_grad = _weight_gradient(thin_grad, flat, down_sum, ctx.scale)
        return input_grad, down_grad, _weight_gradient(rows, thin, up_sum, ctx.scale), None, None, None, None

"""Linear layers whose backward product adds straight to the step's fp32 gradient.

Autograd would round each pass's weight gradient to half precision, store it, and read it again to add it.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlft.model.overrides import Override


def summing_linears(model: nn.Module, sums: Mapping[Tensor, Tensor]) -> Iterator[Override]:
    """`sums` maps a whole, trained weight to the fp32 tensor that collects its gradient."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight in sums:
            yield module, "forward", partial(_forward, module, sums[module.weight])


def _forward(module: nn.Linear, total: Tensor, inputs: Tensor) -> Tensor:
    return _SummingLinear.apply(inputs, module.weight, module.bias, total)


class _SummingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.total = total
        # Not a view, since autograd refuses in-place changes to a view that a custom function returns.
        return nn.functional.linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), total, ctx.total = ctx.saved_tensors, ctx.total, None  # a kept loss must not keep the sum
        rows, flat = gradient.flatten(0, -2), inputs.flatten(0, -2)
        if flat.is_cuda and flat.dtype != total.dtype:
            torch.addmm(total, rows.T, flat, out_dtype=total.dtype, out=total)
        else:
            total.addmm_(rows.T.float(), flat.float())
        return gradient @ weight, None, rows.sum(0) if ctx.needs_input_grad[2] else None, None

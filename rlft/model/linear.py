"""Linear layers, plain or with LoRA, whose backward products add to what is there already.

A weight's gradient goes straight to the step's fp32 sum, and layers that share an input share its gradient. Autograd
would round each part to half precision, store it, and read it again to add it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from rlft.hardware import runs_triton
from rlft.model.kernels import SumOf

Gradients = tuple[Tensor | None, Tensor | None]  # of a product's leaves, where they did not go to a sum


class Product:
    """One call of a layer, on inputs [tokens, width]. It is made anew each time, because FSDP2 swaps the weights."""

    def __init__(self, layer: nn.Linear, sum_of: SumOf) -> None:
        self.weight, self.bias, self.sum_of = layer.weight, layer.bias, sum_of
        self.leaves: tuple[Tensor, Tensor | None] = self.weight, self.bias

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs, and what `leaf_gradients` needs besides the inputs."""
        return linear(inputs, self.weight, self.bias), None

    def input_gradient(self, gradient: Tensor, onto: Tensor | None = None) -> Tensor:
        return _add_product(onto, gradient, self.weight)

    def leaf_gradients(self, gradient: Tensor, inputs: Tensor, kept: Any) -> Gradients:
        """Called after `input_gradient`."""
        return self._matrix_gradient(self.weight, gradient, inputs), self._bias_gradient(gradient)

    def _matrix_gradient(self, leaf: Tensor, gradient: Tensor, inputs: Tensor) -> Tensor | None:
        if (total := self.sum_of(leaf)) is None:
            return gradient.T @ inputs if leaf.requires_grad else None
        if inputs.is_cuda and inputs.dtype != total.dtype:
            torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
        else:
            total.addmm_(gradient.T.float(), inputs.float())
        return None

    def _bias_gradient(self, gradient: Tensor) -> Tensor | None:
        if self.bias is None or not self.bias.requires_grad:
            return None
        if (total := self.sum_of(self.bias)) is None or not runs_triton(gradient.device):
            return gradient.sum(0)
        from rlft.model.kernels.sums import add_rows

        add_rows(total, gradient)
        return None


class AdaptedProduct(Product):
    """A frozen layer with LoRA. The thin products go first, so that the large ones add to them for free."""

    def __init__(self, layer: Any, adapter: str, sum_of: SumOf) -> None:
        super().__init__(layer.base_layer, sum_of)
        self.leaves = self.factors = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        self.down, self.up = (factor.detach().to(self.weight.dtype) for factor in self.factors)
        self.scale = layer.scaling[adapter]

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        thin = linear(inputs, self.down).mul_(self.scale)
        return linear(thin, self.up, self.bias).addmm_(inputs, self.weight.T), thin

    def input_gradient(self, gradient: Tensor, onto: Tensor | None = None) -> Tensor:
        self.thin_gradient = (gradient @ self.up).mul_(self.scale)
        return _add_product(onto, self.thin_gradient, self.down).addmm_(gradient, self.weight)

    def leaf_gradients(self, gradient: Tensor, inputs: Tensor, kept: Any) -> Gradients:
        (down, up), thin_gradient = self.factors, vars(self).pop("thin_gradient")
        return self._matrix_gradient(down, thin_gradient, inputs), self._matrix_gradient(up, gradient, kept)


Maker = Callable[[], Product]


def product_maker(layer: Any, adapter: str | None, sum_of: SumOf) -> Maker | None:
    """None for a layer that only its own forward can compute, such as a quantised one."""
    if _is_plain(layer):
        return partial(Product, layer, sum_of)
    if type(layer) is not lora.Linear or not _is_plain(layer.base_layer) or layer.lora_variant:
        return None
    if adapter is None or adapter not in layer.lora_A:
        return partial(Product, layer.base_layer, sum_of)
    return partial(AdaptedProduct, layer, adapter, sum_of) if layer.lora_B[adapter].bias is None else None


def _is_plain(layer: nn.Module) -> bool:
    """compressed-tensors quantises a layer by replacing its forward, and leaves its class alone."""
    return type(layer) is nn.Linear and "forward" not in vars(layer)


def project(makers: Sequence[Maker], inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of layers that share their inputs."""
    return call(_Projections, makers, inputs)


def call(function: Any, makers: Sequence[Maker], inputs: Tensor, *settings: Any) -> Any:
    """Apply an autograd function of (products, settings, inputs, each product's leaves)."""
    products = [make() for make in makers]
    return function.apply(products, settings, inputs, *(leaf for product in products for leaf in product.leaves))


def shared_backward(
    products: Sequence[Product], gradients: Sequence[Tensor], inputs: Tensor, kept: Sequence[Any]
) -> list[Tensor | None]:
    """The gradient of the `inputs` [..., width] that `products` share, and then those of their leaves."""
    flat, total = as_rows(inputs), None
    results: list[Tensor | None] = []
    for product, gradient, own in zip(products, gradients, kept, strict=True):
        rows = as_rows(gradient)
        total = product.input_gradient(rows, total)
        results += product.leaf_gradients(rows, flat, own)
    assert total is not None
    return [total.view(inputs.shape), *results]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def shaped_like(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Not a view, since autograd refuses in-place changes to a view that a custom function returns."""
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1]).detach()


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: list[Product], _settings: Any, inputs: Tensor, *_: Any) -> tuple[Tensor, ...]:
        ctx.products, flat = products, as_rows(inputs)
        outputs, kept = zip(*(product.forward(flat) for product in products), strict=True)
        ctx.save_for_backward(inputs, *kept)
        return tuple(shaped_like(inputs, output) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *kept = ctx.saved_tensors
        return None, None, *shared_backward(ctx.products, gradients, inputs, kept)


def _add_product(onto: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if onto is None else onto.addmm_(left, right)

"""Gemma 2 and 3, which also norm what each half of a layer gives."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rlft.model.families.llama import Llama
from rlft.model.families.ops import Attention, Ops, Update


class Gemma(Llama):
    model_types: tuple[str, ...] = ()

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.logit_softcap = self.config.final_logit_softcapping

    @property
    def activation(self) -> str:
        return self.config.hidden_activation

    @property
    def extra_activations(self) -> int:
        return 2 * self.config.hidden_size

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        return norm.eps, 1.0

    def layer(
        self, ops: Ops, layer: Any, residual: Tensor, update: Update | None, context: Any, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        residual, normed = ops.add_and_norm(layer.input_layernorm, residual, update)
        update = ops.norm(layer.post_attention_layernorm, self.mix(ops, layer, normed, context))
        residual, normed = ops.add_and_norm(layer.pre_feedforward_layernorm, residual, update)
        return residual, ops.norm(layer.post_feedforward_layernorm, self.feed_forward(ops, layer, residual, normed))

    def feed_forward(self, ops: Ops, layer: Any, residual: Tensor, normed: Tensor) -> Update:
        return ops.mlp(layer.mlp, normed)


class Gemma2(Gemma):
    model_types = ("gemma2",)

    def attention(self, module: Any) -> Attention:
        return replace(super().attention(module), softcap=module.attn_logit_softcapping)


class Gemma3(Gemma):
    model_types = ("gemma3", "gemma3_text")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config is not self.config:  # the multimodal model's forward has no cap
            self.logit_softcap = None

    def attention(self, module: Any) -> Attention:
        return replace(super().attention(module), rotary=module.layer_type)

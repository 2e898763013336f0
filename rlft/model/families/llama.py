"""Llama, and the families with its layer: Qwen2, Qwen3 and Qwen3 MoE."""

from typing import Any

from torch import Tensor

from rlft.model.families.family import Family, Ops


class Llama(Family):
    model_types: tuple[str, ...] = ("llama", "qwen2", "qwen3", "qwen3_moe")
    packs = fuses = has_layer = True

    def window(self, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", None)

    def layer(self, ops: Ops, layer: Any, residual: Tensor, update: Any, context: Any) -> tuple[Tensor, Tensor]:
        attention = layer.self_attn
        residual, normed = ops.add_and_norm(layer.input_layernorm, residual, update)
        mixed = ops.attend(attention, normed, self.window(attention), context)
        update = ops.linear(attention.o_proj, mixed, self.residual_scale)
        residual, normed = ops.add_and_norm(layer.post_attention_layernorm, residual, update)
        return residual, ops.mlp(layer.mlp, normed, self.residual_scale)

"""Llama, and the families with its layer: Qwen2, Qwen3 and Qwen3 MoE."""

from typing import Any

from torch import Tensor

from rlft.model.families.family import Family
from rlft.model.families.ops import Attention, DeltaNet, Ops, Update


class Llama(Family):
    model_types: tuple[str, ...] = ("llama", "qwen2", "qwen3", "qwen3_moe")
    packs = fuses = has_layer = True

    def mixer(self, layer: Any) -> Attention | DeltaNet:
        return self.attention(layer.self_attn)

    def attention(self, module: Any) -> Attention:
        names = ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "v_norm")
        parts: dict[str, Any] = {name: getattr(module, name, None) for name in names}
        return Attention(
            index=module.layer_idx,
            heads=self.config.num_attention_heads,
            kv_heads=self.config.num_attention_heads // module.num_key_value_groups,
            size=module.head_dim,
            scale=float(module.scaling),
            rotated=module.head_dim,
            window=getattr(module, "sliding_window", None),
            **parts,
        )

    def layer(
        self, ops: Ops, layer: Any, residual: Tensor, update: Update | None, context: Any, *inputs: Tensor
    ) -> tuple[Tensor, Update]:
        residual, normed = ops.add_and_norm(layer.input_layernorm, residual, update)
        update = self.mix(ops, layer, normed, context)
        residual, normed = ops.add_and_norm(layer.post_attention_layernorm, residual, update)
        if hasattr(layer.mlp, "experts"):
            return residual, self.mixture(ops, layer.mlp, normed)
        return residual, ops.mlp(layer.mlp, normed, self.residual_scale)

    def mix(self, ops: Ops, layer: Any, normed: Tensor, context: Any) -> Update:
        mixed = ops.attend(self.attention(layer.self_attn), normed, context)
        return ops.linear(layer.self_attn.o_proj, mixed, self.residual_scale)

    def mixture(self, ops: Ops, block: Any, normed: Tensor) -> Tensor:
        return routed(ops, block.gate, block.experts, normed, normed)


def routed(ops: Ops, router: Any, experts: Any, router_inputs: Tensor, inputs: Tensor) -> Tensor:
    _, weights, chosen = router(router_inputs.flatten(0, -2))
    return ops.experts(experts, inputs.flatten(0, -2), chosen, weights).view_as(inputs)

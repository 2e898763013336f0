"""Qwen3.5, dense and MoE: gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rlft.model.families.llama import Llama
from rlft.model.families.ops import Attention, DeltaNet, Ops, Update


class Qwen35(Llama):
    model_types = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
    rotates_like_llama = False

    @property
    def extra_activations(self) -> int:
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return max(
            0, 4 * keys + 9 * config.linear_num_value_heads * config.linear_value_head_dim - 4 * config.hidden_size
        )

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        return norm.eps, 1.0

    def rotary(self, decoder: Any, positions: Tensor, kind: str | None) -> tuple[Tensor, Tensor]:
        """A position has a time, a height and a width, which are equal in text."""
        return super().rotary(decoder, positions.expand(3, -1, -1), kind)

    def mixer(self, layer: Any) -> Attention | DeltaNet:
        return self.delta_net(layer.linear_attn) if hasattr(layer, "linear_attn") else super().mixer(layer)

    def attention(self, module: Any) -> Attention:
        share = self.config.rope_parameters.get("partial_rotary_factor", 1.0)
        return replace(super().attention(module), rotated=int(module.head_dim * share), gated=True)

    def delta_net(self, module: Any) -> DeltaNet:
        shape = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, module.conv_kernel_size
        return DeltaNet(module.layer_idx, module, *shape, module.layer_norm_epsilon)

    def mix(self, ops: Ops, layer: Any, normed: Tensor, context: Any) -> Update:
        if not hasattr(layer, "linear_attn"):
            return super().mix(ops, layer, normed, context)
        return ops.linear(layer.linear_attn.out_proj, ops.recur(self.delta_net(layer.linear_attn), normed, context))

    def mixture(self, ops: Ops, block: Any, normed: Tensor) -> Tensor:
        shared = ops.total(ops.mlp(block.shared_expert, normed))
        return super().mixture(ops, block, normed) + block.shared_expert_gate(normed).sigmoid() * shared

"""Gemma 4: late layers read earlier ones' keys and values, and each layer may have experts and its own embedding."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rlft.model.families.gemma import Gemma
from rlft.model.families.llama import routed
from rlft.model.families.ops import Attention, Ops, Update


class Gemma4(Gemma):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    rotates_like_llama = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        kinds = self.config.layer_types[: self.config.num_hidden_layers - self.config.num_kv_shared_layers]
        self.sources = {kind: index for index, kind in enumerate(kinds)}  # the last of each kind with its own keys
        # The unified models have neither setting.
        self.has_experts = getattr(self.config, "enable_moe_block", False)
        self.has_layer_inputs = bool(getattr(self.config, "hidden_size_per_layer_input", 0))

    @property
    def extra_activations(self) -> int:
        config, hidden = self.config, self.config.hidden_size
        heads = 3 * config.num_attention_heads * max(layer.head_dim for layer in config.per_layer_config)
        doubled = config.use_double_wide_mlp * config.num_kv_shared_layers / config.num_hidden_layers
        experts = self.has_experts and config.top_k_experts * (3 * config.moe_intermediate_size + hidden)
        return heads + int(2 * doubled * config.intermediate_size) + experts

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        return self.config.rms_norm_eps, 0.0

    def attention(self, module: Any) -> Attention:
        source = self.sources[module.layer_type] if module.is_kv_shared_layer else None
        return replace(super().attention(module), rotary=module.layer_type, source=source)

    def layer_inputs(self, decoder: Any, token_ids: Tensor, embeddings: Tensor) -> list[tuple[Tensor, ...]]:
        if not self.has_layer_inputs:
            return super().layer_inputs(decoder, token_ids, embeddings)
        inputs = decoder.project_per_layer_inputs(embeddings, decoder.get_per_layer_inputs(token_ids, embeddings))
        return [(each,) for each in inputs.unbind(-2)]

    def layer(
        self, ops: Ops, layer: Any, residual: Tensor, update: Update | None, context: Any, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        residual, update = super().layer(ops, layer, residual, update, context)
        if self.has_layer_inputs:
            residual, (own,) = residual + update, inputs
            gated = layer.act_fn(layer.per_layer_input_gate(residual.to(own.dtype))) * own
            update = ops.norm(layer.post_per_layer_input_norm, ops.linear(layer.per_layer_projection, gated))
        return residual * layer.layer_scalar, update * layer.layer_scalar

    def feed_forward(self, ops: Ops, layer: Any, residual: Tensor, normed: Tensor) -> Update:
        dense = ops.mlp(layer.mlp, normed)
        if not self.has_experts:
            return dense
        inputs = ops.norm(layer.pre_feedforward_layernorm_2, residual)
        sparse = routed(ops, layer.router, layer.experts, residual.to(inputs.dtype), inputs)
        return ops.norm(layer.post_feedforward_layernorm_1, dense) + ops.norm(
            layer.post_feedforward_layernorm_2, sparse
        )

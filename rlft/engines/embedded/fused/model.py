"""One decoding step of a Llama-like model, on that model's own weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.fused.attention import attend, rotate_and_store
from rlft.engines.embedded.fused.linear import add_and_norm, linear, swiglu
from rlft.hardware import gpu_generation
from rlft.model.attention import attention_window
from rlft.model.lora import lora_layers

FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite"})


def is_supported(forward: Forward) -> bool:
    model, config = forward.model, forward.config
    if config.model_type not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        return False
    return (
        forward.has_whole_weights
        and not any(lora_layers(model))
        and model.model.layers[0].self_attn.head_dim in (16, 32, 64, 128)
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")  # these depend on the row's length
        and config.hidden_act == "silu"
        and not getattr(config, "mlp_bias", False)
        and (config.model_type != "qwen3_moe" or _experts_stay_on_device(forward))
    )


def _experts_stay_on_device(forward: Forward) -> bool:
    """Experts run as transformers wrote them. A graph can hold that only where the host never reads the routing."""
    grouped = forward.config._experts_implementation == "grouped_mm" and forward.dtype == torch.bfloat16
    return grouped and gpu_generation(forward.device) == 9


class FusedModel:
    """Copies only the Q, K and V weights, to join them."""

    def __init__(self, forward: Forward) -> None:
        self.config, self.backbone, self.head = forward.config, forward.model.model, forward.model.lm_head
        self.qkv = [_joined_qkv(layer.self_attn) for layer in self.backbone.layers]
        is_granite = self.config.model_type == "granite"
        self.embedding_scale = self.config.embedding_multiplier if is_granite else 1.0
        self.residual_scale = float(self.config.residual_multiplier) if is_granite else 1.0
        self.logit_scale = 1 / self.config.logits_scaling if is_granite else 1.0

    def rotary(self, length: int) -> tuple[Tensor, Tensor]:
        """fp32 cosines and sines, [length, head_dim] each."""
        positions = torch.arange(length, device=self.head.weight.device)[None]
        cos, sin = self.backbone.rotary_emb(positions.float(), positions)
        return cos[0].contiguous(), sin[0].contiguous()

    def step(
        self, tokens: Tensor, layout: Tensor, caches: Sequence[Tensor], rotary: tuple[Tensor, Tensor], logits: Tensor
    ) -> None:
        """Read tokens [rows] into the caches, and write the next token's fp32 logits [1, rows, vocab]."""
        update = self.backbone.embed_tokens(tokens)[None].float() * self.embedding_scale
        residual = torch.zeros_like(update[0])
        for layer, qkv, cache in zip(self.backbone.layers, self.qkv, caches, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            x = add_and_norm(residual, update, layer.input_layernorm)
            queries = rotate_and_store(linear(x, *qkv), cache, layout, rotary, attention)
            x = attend(queries, cache, layout, float(attention.scaling), attention_window(attention))
            update = linear(x, attention.o_proj.weight, attention.o_proj.bias, self.residual_scale)
            x = add_and_norm(residual, update, layer.post_attention_layernorm)
            if hasattr(mlp, "experts"):
                update = mlp(x[None])
            else:
                x = swiglu(x, mlp.gate_proj.weight, mlp.up_proj.weight)
                update = linear(x, mlp.down_proj.weight, None, self.residual_scale)
        linear(add_and_norm(residual, update, self.backbone.norm), self.head.weight, None, self.logit_scale, logits)


def _joined_qkv(attention: Any) -> tuple[Tensor, Tensor | None]:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    bias = None if attention.q_proj.bias is None else torch.cat([projection.bias for projection in projections])
    return torch.cat([projection.weight for projection in projections]), bias

"""One decoding step of a family's layers, on the model's own weights."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.fused.attention import attend, rotate_and_store
from rlft.engines.embedded.fused.linear import add_and_norm, linear, swiglu
from rlft.hardware import gpu_generation
from rlft.model.families import Attention, Ops, family_of
from rlft.model.families.granite import Granite
from rlft.model.families.llama import Llama
from rlft.model.families.mistral import Mistral
from rlft.model.lora import lora_layers


def is_supported(forward: Forward) -> bool:
    model, config = forward.model, forward.config
    if config.model_type not in (*Llama.model_types, *Mistral.model_types, *Granite.model_types):
        return False
    if not family_of(model).has_layer:
        return False
    return (
        forward.has_whole_weights
        and not any(lora_layers(model))
        and model.model.layers[0].self_attn.head_dim in (16, 32, 64, 128)
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")  # these depend on the row's length
        and config.hidden_act == "silu"
        and not getattr(config, "mlp_bias", False)
        and (not any(hasattr(layer.mlp, "experts") for layer in model.model.layers) or _experts_stay_on_device(forward))
    )


def _experts_stay_on_device(forward: Forward) -> bool:
    """Experts run as transformers wrote them. A graph can hold that only where the host never reads the routing."""
    grouped = forward.config._experts_implementation == "grouped_mm" and forward.dtype == torch.bfloat16
    return grouped and gpu_generation(forward.device) == 9


class FusedModel:
    """The sampler's operations. It copies only the Q, K and V weights, to join them."""

    def __init__(self, forward: Forward) -> None:
        self.family, self.backbone, self.head = family_of(forward.model), forward.model.model, forward.model.lm_head
        self.qkv = [_joined_qkv(layer.self_attn) for layer in self.backbone.layers]

    def rotary(self, length: int) -> tuple[Tensor, Tensor]:
        """fp32 cosines and sines, [length, head_dim] each."""
        positions = torch.arange(length, device=self.head.weight.device)[None]
        cos, sin = self.backbone.rotary_emb(positions.float(), positions)
        return cos[0].contiguous(), sin[0].contiguous()

    def step(
        self, tokens: Tensor, layout: Tensor, caches: Sequence[Tensor], rotary: tuple[Tensor, Tensor], logits: Tensor
    ) -> None:
        """Read tokens [rows] into the caches, and write the next token's fp32 logits [1, rows, vocab]."""
        update = self.backbone.embed_tokens(tokens)[None].float() * self.family.embedding_scale
        residual, ops = torch.zeros_like(update[0]), cast(Ops, self)  # it has those that these families use
        for layer, cache in zip(self.backbone.layers, caches, strict=True):
            residual, update = self.family.layer(ops, layer, residual, update, (cache, layout, rotary))
        linear(
            self.add_and_norm(self.backbone.norm, residual, update)[1],
            self.head.weight,
            None,
            self.family.logit_scale,
            logits,
        )

    def add_and_norm(self, norm: Any, residual: Tensor, update: Any) -> tuple[Tensor, Tensor]:
        return residual, add_and_norm(residual, update.view(-1, *residual.shape), norm)

    def attend(self, attention: Attention, normed: Tensor, context: Any) -> Tensor:
        (cache, layout, rotary), module = context, self.backbone.layers[attention.index].self_attn
        queries = rotate_and_store(linear(normed, *self.qkv[attention.index]), cache, layout, rotary, module)
        return attend(queries, cache, layout, attention.scale, attention.window)

    def linear(self, layer: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return linear(inputs, layer.weight, layer.bias, scale)

    def mlp(self, mlp: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return self.linear(mlp.down_proj, swiglu(inputs, mlp.gate_proj.weight, mlp.up_proj.weight), scale)

    def experts(self, experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return experts(inputs, chosen, weights)


def _joined_qkv(attention: Any) -> tuple[Tensor, Tensor | None]:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    bias = None if attention.q_proj.bias is None else torch.cat([projection.bias for projection in projections])
    return torch.cat([projection.weight for projection in projections]), bias

"""Faster or leaner forwards for a model's layers, with the same results."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from rlft.model.overrides import Override

# Families whose norms, gated MLPs and rotary embedding are the ones that Liger fuses.
FUSABLE = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "granite", "smollm3"}
)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length beyond which LongRoPE changes its frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def checkpointed_layers(model: PreTrainedModel) -> Iterator[Override]:
    """transformers' own switch works only in train mode, which would turn dropout on."""
    for layer in decoder_layers(model):
        yield layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def fused_layers(model: PreTrainedModel) -> Iterator[Override]:
    logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)  # it lists back ends for other chips
    from liger_kernel.transformers.functional import liger_geglu, liger_rms_norm, liger_swiglu
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    gemma = model.config.model_type.startswith("gemma")
    activation = model.config.hidden_activation if gemma else model.config.hidden_act
    gate = {"silu": liger_swiglu, "gelu_pytorch_tanh": liger_geglu}.get(activation)

    def norm(module: Any, hidden: Tensor) -> Tensor:
        epsilon, offset, casting = (module.eps, 1.0, "gemma") if gemma else (module.variance_epsilon, 0.0, "llama")
        # In place, the backward pass would overwrite a gradient that a residual branch still needs.
        return liger_rms_norm(hidden, module.weight, epsilon, offset, casting, in_place=False)

    yield sys.modules[type(model).__module__], "apply_rotary_pos_emb", liger_rotary_pos_emb
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            yield module, "forward", partial(norm, module)
        elif gate and type(module).__name__.endswith("MLP"):
            yield module, "forward", partial(_gated_mlp, module, gate)


def _gated_mlp(module: Any, gate: Callable[[Tensor, Tensor], Tensor], hidden: Tensor) -> Tensor:
    return module.down_proj(gate(module.gate_proj(hidden), module.up_proj(hidden)))


def fused_adapters(model: PreTrainedModel, name: str) -> Iterator[Override]:
    """peft's forward copies every input to fp32 and makes three more passes over the output."""
    for module in model.modules():
        plain = type(module) is lora.Linear and type(module.base_layer) is nn.Linear and not module.lora_variant
        if plain and name in module.lora_A and module.lora_B[name].bias is None:
            yield module, "forward", partial(_adapted_linear, module, name)


def _adapted_linear(module: Any, name: str, hidden: Tensor) -> Tensor:
    flat = hidden.flatten(0, -2)
    down, up = module.lora_A[name].weight.to(flat.dtype), module.lora_B[name].weight.to(flat.dtype)
    output = module.base_layer(flat).addmm_(linear(flat, down), up.T, alpha=module.scaling[name])
    return output.unflatten(0, hidden.shape[:-1])

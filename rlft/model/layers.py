"""Faster or leaner forwards for a model's layers, with the same results."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from rlft.hardware import gpu_generation
from rlft.model.experts import mix_experts
from rlft.model.overrides import Override

# Families whose norms, gated MLPs and rotary embedding have fused kernels.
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


def fused_layers(model: PreTrainedModel, device: torch.device) -> Iterator[Override]:
    logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)  # it lists back ends for other chips
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction as JoinedSwiGLU
    from liger_kernel.transformers.functional import liger_geglu, liger_swiglu
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    from rlft.model.triton_norm import rms_norm  # Triton is only installed on Linux

    gemma = model.config.model_type.startswith("gemma")
    activation = model.config.hidden_activation if gemma else model.config.hidden_act
    gate = {"silu": liger_swiglu, "gelu_pytorch_tanh": liger_geglu}.get(activation)
    can_group = activation == "silu" and (device.type != "cuda" or gpu_generation(device) >= 8)

    def norm(module: Any, hidden: Tensor) -> Tensor:
        epsilon, offset = (module.eps, 1.0) if gemma else (module.variance_epsilon, 0.0)
        return rms_norm(hidden, module.weight, epsilon, offset)

    yield sys.modules[type(model).__module__], "apply_rotary_pos_emb", liger_rotary_pos_emb
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            yield module, "forward", partial(norm, module)
        elif gate and type(module).__name__.endswith("MLP"):
            yield module, "forward", partial(_gated_mlp, module, gate)
        elif can_group and _are_stock_experts(module, model):
            yield module, "forward", partial(mix_experts, module, JoinedSwiGLU.apply)


def _are_stock_experts(module: nn.Module, model: PreTrainedModel) -> bool:
    """Quantised ones are of another class."""
    stock = type(module).__name__.endswith("Experts") and type(module).__module__ == type(model).__module__
    return stock and model.config._experts_implementation == "grouped_mm"


def _gated_mlp(module: Any, gate: Callable[[Tensor, Tensor], Tensor], hidden: Tensor) -> Tensor:
    return module.down_proj(gate(module.gate_proj(hidden), module.up_proj(hidden)))

"""Estimate the memory that training needs, from a model's config."""

from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedConfig

from rlft.model.families import Family

GIB = 2**30
LOSS_WORKSPACE = 3 * GIB // 2


class ActivationCost(NamedTuple):
    """Bytes that a pass keeps per token for its backward pass, by `Checkpointing`."""

    plain: int
    checkpointed: int
    offloaded: int

    @classmethod
    def of(cls, family: Family, dtype: torch.dtype, fused: bool, lean_mlp: bool = False) -> "ActivationCost":
        config = family.config
        hidden, layers = config.hidden_size, config.num_hidden_layers
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        if experts := getattr(config, "num_experts_per_tok", None):
            inner = experts * (getattr(config, "moe_intermediate_size", inner) + hidden)
        inner = max(inner) if isinstance(inner, list) else inner
        kept = 2 if lean_mlp and not experts else 3
        rest = (8 if fused else 14) * hidden + family.extra_activations
        layer = (rest + (kept if fused else 4) * inner) * dtype.itemsize
        # The backward pass of one layer holds about as much again as its forward kept.
        return cls((layers + 1) * layer, layers * hidden * dtype.itemsize + 2 * layer, 2 * rest * dtype.itemsize)


def cache_values(config: PreTrainedConfig, sharing: int = 1) -> int:
    """Keys and values per token on each of `sharing` devices, if every layer keeps them."""
    config, total = config.get_text_config(), 0
    varies = getattr(config, "is_heterogeneous", False)  # such a config refuses to name one head size
    for layer in config.per_layer_config if varies else [config] * config.num_hidden_layers:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        total += 2 * max(1, (getattr(layer, "num_key_value_heads", None) or heads) // sharing) * width
    return total


def optimizer_bytes(trained_parameters: int, dtype: torch.dtype) -> int:
    """An fp32 gradient and two moments, and an fp32 master copy of half-precision weights."""
    return trained_parameters * (12 if dtype == torch.float32 else 16)


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate. On a CPU a fixed share, so that passes, and so roundings, repeat."""
    if device.type != "cuda":
        return psutil.virtual_memory().total // 4
    free, total = torch.cuda.mem_get_info(device)
    # Both of torch's counters keep what a sleeping vLLM has given back, so `reach` can be more than `total`.
    reach = free + torch.cuda.memory_reserved(device)
    if (share := torch.cuda.get_per_process_memory_fraction(device)) < 1:  # torch enforces this by its counters
        reach = min(reach, int(total * share))
    return reach - torch.cuda.memory_allocated(device)

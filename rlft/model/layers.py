"""Recompute a model's layers in the backward pass, and find where its RoPE changes."""

from collections.abc import Iterator
from functools import partial

from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from rlft.model.overrides import Override
from rlft.model.transformers_private import decoder_layers


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length beyond which LongRoPE changes its factors, if it does."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    differs = any(rope.get(f"short_{name}") != rope.get(f"long_{name}") for name in ("factor", "mscale"))
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" and differs else None


def checkpointed_layers(model: PreTrainedModel) -> Iterator[Override]:
    """transformers' own switch works only in train mode, which would turn dropout on."""
    for layer in decoder_layers(model):
        yield layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

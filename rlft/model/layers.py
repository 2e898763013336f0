"""Find a model's RoPE, and where it changes."""

from torch import nn
from transformers import PreTrainedConfig


def rotary_embeddings(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length beyond which LongRoPE changes its factors, if it does."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    differs = any(rope.get(f"short_{name}") != rope.get(f"long_{name}") for name in ("factor", "mscale"))
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" and differs else None

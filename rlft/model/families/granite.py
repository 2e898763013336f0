"""Granite: Llama with three multipliers."""

from typing import Any

from rlft.model.families.llama import Llama


class Granite(Llama):
    model_types = ("granite",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_scale, self.residual_scale = config.embedding_multiplier, float(config.residual_multiplier)
        self.logit_scale = 1 / config.logits_scaling

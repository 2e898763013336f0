"""Gemma 2 and 3."""

from typing import Any

from rlft.model.families.family import Family


class Gemma2(Family):
    """It caps its attention scores, which packed attention does not."""

    model_types = ("gemma2",)
    fuses = True

    @property
    def activation(self) -> str:
        return self.config.hidden_activation

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        return norm.eps, 1.0


class Gemma3(Gemma2):
    model_types = ("gemma3_text",)
    packs = True

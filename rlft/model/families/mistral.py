"""Mistral and Mixtral, whose layers all have the window of their config."""

from dataclasses import replace
from typing import Any

from rlft.model.families.llama import Llama
from rlft.model.families.ops import Attention


class Mistral(Llama):
    model_types = ("mistral", "mixtral")

    def attention(self, module: Any) -> Attention:
        return replace(super().attention(module), window=self.config.sliding_window)

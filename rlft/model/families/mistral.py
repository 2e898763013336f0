"""Mistral and Mixtral, whose layers all have the window of their config."""

from typing import Any

from rlft.model.families.llama import Llama


class Mistral(Llama):
    model_types = ("mistral", "mixtral")

    def window(self, attention: Any) -> int | None:
        return self.config.sliding_window

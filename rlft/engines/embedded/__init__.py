"""Sampling inside the training process, on the training model's own weights."""

from rlft.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]

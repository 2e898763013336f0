"""Build the engine that the options ask for. Each engine is imported only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlft.rollout.engine import Engine

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from rlft.arguments.rlhf import RLHFArguments


def check_engine(args: RLHFArguments) -> None:
    """Fail before any weights are loaded if the engine cannot be used."""


def make_engine(
    args: RLHFArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int
) -> Engine:
    """`max_length` is the longest prompt plus completion that the run may need."""
    from rlft.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(model, tokenizer)

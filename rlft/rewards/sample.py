"""One completion, as rewards see it."""

from dataclasses import dataclass, field
from typing import Any

from rlft.data.prompt import Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    token_ids: list[int]
    text: str
    finish_reason: str
    # Of a trajectory, whose `text` is its last reply and whose `token_ids` include what the model only read:
    replies: list[dict[str, Any]] | None = None  # the messages after the prompt
    reply_ids: list[list[int]] | None = None  # the sampled ids, turn by turn
    infos: dict[str, Any] = field(default_factory=dict)

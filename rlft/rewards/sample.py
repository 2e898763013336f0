"""One completion, as rewards see it."""

from dataclasses import dataclass

from rlft.data.prompt import Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    token_ids: list[int]
    text: str
    finish_reason: str

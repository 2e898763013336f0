"""One dataset row, ready to sample from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]  # the rendered chat, tokenised once
    messages: list[dict[str, Any]]
    columns: dict[str, Any]  # the row as written, for the rewards
    source: str  # where the row came from, such as "train.jsonl:12"
    reference: Any = None  # the row's gold answer or reply, wherever its layout keeps one
    teacher_ids: tuple[int, ...] | None = None  # the chat as a teacher reads it, if that differs
    reply_ids: tuple[int, ...] | None = None  # the row's written reply, if the run trains on those

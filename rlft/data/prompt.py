"""One dataset row, ready to sample from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlft.data.sample import Prefix


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]  # the rendered chat, tokenised once
    messages: list[dict[str, Any]]
    columns: dict[str, Any]  # the row as written, for the rewards
    source: str  # where the row came from, such as "train.jsonl:12"
    reference: Any = None  # the row's gold answer or reply, wherever its layout keeps one
    teacher_ids: tuple[int, ...] | None = None  # the chat as a teacher reads it, if that differs
    reply_ids: tuple[int, ...] | None = None  # the row's written reply, if the run trains on those

    @cached_property
    def prefix(self) -> Prefix:
        return Prefix.of(self.token_ids)

    @cached_property
    def teacher_prefix(self) -> Prefix | None:
        return Prefix.of(self.teacher_ids) if self.teacher_ids else None

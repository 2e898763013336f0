"""One completion, as rewards see it."""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from rlft.data.prompt import Prompt


def new_request_id() -> str:
    return f"chatcmpl-{uuid4().hex}"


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
    scheduled_ids: list[list[int]] = field(default_factory=list)  # of each reply, as a scheduler left them
    request_id: str = field(default_factory=new_request_id, compare=False)  # a scheduler knows it as `uuid`

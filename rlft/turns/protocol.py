"""A request and a reply, in the shapes that ms-swift's schedulers and environments read."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from rlft.data.episode import new_request_id
from rlft.data.layouts import Message, structured
from rlft.rewards.shown import default_system, row_of, with_system
from rlft.turns.conversation import Conversation

# Fields that would change the prompt, which is only ever rendered from the row and the messages.
FIXED_FIELDS = ("images", "audios", "videos", "objects", "tools", "chat_template_kwargs")


@dataclass
class RolloutInferRequest:
    messages: list[Message]
    data_dict: dict[str, Any] = field(default_factory=dict)  # the dataset's row
    uuid: str = field(default_factory=new_request_id)
    images: list = field(default_factory=list)
    audios: list = field(default_factory=list)
    videos: list = field(default_factory=list)
    objects: dict = field(default_factory=dict)
    tools: list | None = None
    chat_template_kwargs: dict = field(default_factory=dict)
    add_eos: bool | None = None


def request_of(conversation: Conversation) -> RolloutInferRequest:
    row = {name: value for name, value in row_of(conversation.prompt).items() if value is not None}
    row |= {"messages": conversation.messages} | (structured(row, "data_dict", dict) if row.get("data_dict") else {})
    messages = with_system(conversation.messages, default_system(conversation.seams.template, conversation.variables))
    variables = deepcopy(conversation.variables)
    tools = variables.pop("tools", None)
    return RolloutInferRequest(
        deepcopy(messages), deepcopy(row), conversation.request_id, tools=tools, chat_template_kwargs=variables
    )


def choice_of(conversation: Conversation, opening: str) -> SimpleNamespace:
    completion = conversation.completion
    return SimpleNamespace(
        index=0,
        message=_Reply(conversation, opening),
        finish_reason=completion.finish_reason,
        token_ids=list(completion.token_ids),
        logprobs={"content": [{"logprob": logprob} for logprob in completion.logprobs]},
        routed_experts=None,
    )


class _Reply:
    def __init__(self, conversation: Conversation, opening: str) -> None:
        self.role, self.content, self.reasoning_content = "assistant", opening + conversation.text, None
        self._parse = conversation.reply_parser(conversation.variables.get("tools"))

    @cached_property
    def tool_calls(self) -> list[SimpleNamespace] | None:
        """None also for a malformed call, and for a model whose calls have no known form."""
        _, calls = self._parse() or ({}, [])
        return list(map(_tool_call, calls)) or None


def _tool_call(call: dict[str, Any]) -> SimpleNamespace:
    function = SimpleNamespace(name=call["name"], arguments=json.dumps(call["arguments"], ensure_ascii=False))
    return SimpleNamespace(function=function, type="function", id=f"toolcall-{uuid4().hex}")

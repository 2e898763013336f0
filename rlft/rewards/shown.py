"""What ms-swift adds to a row and a reply before a plugin sees them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlft.data.layouts import BadRow, Chat, Message
from rlft.data.prompt import Prompt

_THOUGHT = re.compile(r"(<think>\s*(</think>\s*)?|</think>\s*|<\|channel>thought\s*<channel\|>)\Z")
_PLACE = re.compile(r":\d+$|(:[\w.-]+)? row \d+$")  # a line, or a subset and a row
TAIL_TOKENS = 32  # enough for any opening
_MARK = "rlft7f3a9system"


def opening(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """The reasoning markup that a template wrote at the end of a prompt. It counts as the start of the reply."""
    found = _THOUGHT.search(tokenizer.decode(list(token_ids[-TAIL_TOKENS:])))
    return found.group() if found else ""


def default_system(template: Any, variables: Mapping[str, Any]) -> str:
    """The system prompt that a chat template writes where a chat has none."""
    question = {"role": "user", "content": "?"}
    try:
        bare = template.render(Chat([question], None, dict(variables)))
        marked = template.render(Chat([{"role": "system", "content": _MARK}, question], None, dict(variables)))
    except BadRow:
        return ""
    head, found, tail = marked.partition(_MARK)
    return bare[len(head) : -len(tail)] if found and bare.startswith(head) and bare.endswith(tail) else ""


def with_system(messages: list[Message], system: str) -> list[Message]:
    has_one = any(message["role"] == "system" for message in messages)
    return [{"role": "system", "content": system}, *messages] if system and not has_one else messages


def row_of(prompt: Prompt) -> dict[str, Any]:
    """The row's columns, and as `dataset` the file or hub id that it came from."""
    return {"dataset": _PLACE.sub("", prompt.source)} | prompt.columns

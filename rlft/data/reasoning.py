"""The text that a model would sample to give a written reply: its reasoning, its answer and its tool calls.

Templates are made for history, where most leave reasoning out. So each way to write the reply is checked against it.
"""

import re
from collections import Counter
from collections.abc import Iterator

from rlft.data.cells import leaves
from rlft.data.layouts import Chat
from rlft.data.messages import REASONING_KEYS, Message, reasoning_of
from rlft.data.rows import BadRow
from rlft.data.template import Template

_OPEN, _CLOSE = "<think>", "</think>"
_TAGS = re.compile("</?think>")
_WORD = re.compile("[A-Za-z0-9]+")  # what no template escapes


def reply_text(template: Template, chat: Chat, prompt: str, closing: str) -> str:
    """What follows `prompt`, without the template's `closing` of a reply."""
    assert chat.reply
    for text in _ways(template, chat, chat.reply, prompt, closing):
        if text is not None and has_all_of(chat.reply, text):
            return text
    if chat.reply.get("tool_calls") and not reasoning_of(chat.reply):
        raise BadRow(
            "no chat template writes these tool calls, and all of their reply, as a continuation of the prompt"
        )
    raise BadRow(
        "the chat template has no place for this reply's reasoning or tool calls. "
        "If the model can think, give --enable_thinking true"
    )


def has_all_of(reply: Message, text: str) -> bool:
    at = 0
    for piece in _TAGS.split(reasoning_of(reply) + _CLOSE + reply["content"]):
        if (at := text.find(piece.strip(), at)) < 0:
            return False
        at += len(piece.strip())
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    values = (_WORD.search(leaf) for call in calls for leaf in leaves(call["arguments"]) if isinstance(leaf, str))
    has_names = all(text.count(name) >= count for name, count in Counter(call["name"] for call in calls).items())
    return has_names and all(word in text for word in {value[0] for value in values if value})


def _ways(template: Template, chat: Chat, reply: Message, prompt: str, closing: str) -> Iterator[str | None]:
    """The template's own ways come first. None stands for one that does not continue the prompt."""

    def written(message: Message, after: str = prompt) -> str | None:
        if not template.is_chat or template.is_marked(chat.messages):
            return None
        whole = template.render(chat._replace(messages=[*chat.messages, message]), closed=True)
        text = whole.removeprefix(after).removesuffix(closing)
        is_doubled = text.count(_CLOSE) > max(1, reply["content"].count(_CLOSE))  # an empty block before the reply's
        return text if whole.startswith(after) and not is_doubled else None

    yield written(reply)
    thoughts, text = reasoning_of(reply), reply["content"]
    if thoughts:  # templates differ in the key that they read
        yield written(reply | dict.fromkeys(REASONING_KEYS, thoughts))
    is_opened = template.is_chat and prompt.rstrip().endswith(_OPEN)
    if reply.get("tool_calls"):
        head, tag, answer = text.rpartition(_CLOSE)
        bare = {key: value for key, value in reply.items() if key not in REASONING_KEYS} | {"content": answer}
        calls = written(bare, prompt.rstrip().removesuffix(_OPEN) if is_opened else prompt)
        if calls is None:
            return
        text = head + tag + (calls.partition(_CLOSE)[2] if _CLOSE in calls else calls)
    if thoughts and not (prompt.rstrip().endswith(_CLOSE) or template.has_other_reasoning_markup):
        text = f"{_OPEN}\n{thoughts.strip()}\n{_CLOSE}\n\n{text}"
    if is_opened:
        text = text.lstrip().removeprefix(_OPEN).lstrip("\n") if _CLOSE in text else f"\n{_CLOSE}\n\n{text}"
    yield text

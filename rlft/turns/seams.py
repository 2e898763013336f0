"""The tokens between two replies: the end of the first, the new messages, and the start of the second."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlft.data.layouts import BadRow, Chat, Message
from rlft.data.template import Template

_REPLY, _CUT = "rlft7f3a9reply", "rlft7f3a9cut"  # marks that any template passes through as they are


class Seams:
    """Templates such as Qwen3's rewrite earlier replies, so a conversation is never rendered twice.

    New messages are rendered after a stand-in for the reply, and only what follows that is encoded.
    """

    def __init__(self, template: Template, stop_token_ids: Sequence[int]) -> None:
        self.template, self.tokenizer, self.stop_token_ids = template, template.tokenizer, stop_token_ids
        self._stop = _any_of([self.decode([token]) for token in stop_token_ids])
        self._special = _any_of([t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special])

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)

    def between(self, reply: Message, closed: bool, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        """`closed` says that the reply's own ids end in a stop token, which then takes the place of the template's."""
        chat = [{"role": "user", "content": "?"}, _stand_in(reply), *map(self._as_text, messages)]
        _, found, rest = self.template.render(Chat(chat, None, variables)).partition(_REPLY)
        stop = self._stop.search(rest)
        if not found or ("tool_calls" in reply and not stop):
            raise BadRow("the model's chat template does not write replies and tool calls up to a stop token")
        token_ids = [token for piece in rest[stop.start() if stop else 0 :].split(_CUT) for token in self.encode(piece)]
        if stop and closed:  # it was encoded too, since the text after a special token can be split differently
            return token_ids[next(i for i, token in enumerate(token_ids) if token in self.stop_token_ids) + 1 :]
        return token_ids

    @cached_property
    def reads_calls(self) -> bool:
        """Whether the form of this model's tool calls is known, to its tokenizer or to TRL."""
        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):
            return bool(getattr(self.tokenizer, "response_template", None) or add_response_schema(self.tokenizer))
        return False

    def parse(self, token_ids: list[int], context: list[int], tools: Any) -> tuple[Message, list[dict]] | None:
        """A reply as a message, and the name and arguments of each of its calls. None if it cannot be read."""
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if self.reads_calls:
                reply = self.tokenizer.parse_response(token_ids, prefix=context, tools=tools)
                calls = [call.get("function", call) for call in reply.get("tool_calls") or ()]
                if all(isinstance(call["name"], str) for call in calls):
                    return reply, [{"name": call["name"], "arguments": call.get("arguments") or {}} for call in calls]
        return None

    def _as_text(self, message: Message) -> Message:
        """A special token in an observation is cut in two, so that it cannot end the message or forge another."""
        return message | {"content": self._special.sub(lambda m: m[0][0] + _CUT + m[0][1:], message["content"])}


def _stand_in(reply: Message) -> Message:
    if "tool_calls" not in reply:
        return {"role": "assistant", "content": _REPLY}
    # Some templates only take a result after a call, and name the call in it.
    call = {"type": "function", "function": {"name": reply["tool_calls"][-1]["function"]["name"]}}
    call["function"]["arguments"] = {"x": _REPLY}  # type: ignore[index]
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, filter(None, texts))) or "(?!)")

"""Renders a conversation to the token ids that the model continues."""

import logging
import re
import unicodedata
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import jinja2

from rlft.arguments.data import TemplateArguments
from rlft.arguments.templates import adds_bos
from rlft.data.layouts import BadRow, Chat
from rlft.data.markup import Markup
from rlft.data.messages import Message, with_arguments_as_text

logger = logging.getLogger(__name__)

# Tokens that a message may gain where its text meets the template's.
_SEAM_TOKENS = 4
_LONGEST_TOKEN_CHARS = 256
_WORD = re.compile(r"[A-Za-z]{1,20}[.,:?]?")
_MOST_WORDS = 2**16
_READS_REASONING = re.compile(r"""reasoning_content|enable_thinking|[.'"]thinking\b""")
_MARK = "rlft7f3a9"  # text that any template passes through as it is
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": _MARK}}}


class Template:
    """The tokenizer's chat template with the run's variables; for a base model, the texts joined by blank lines."""

    def __init__(self, data: TemplateArguments, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.system = data.system
        self.is_chat = data.use_chat_template and bool(tokenizer.chat_template)
        self.variables = data.variables
        for name in self.variables:
            if not self.is_chat or name not in str(tokenizer.chat_template):
                logger.warning("%s has no effect: the prompts are not rendered by a template that reads it.", name)
        # A chat template writes its own BOS. Plain text gets one if the tokenizer would add it.
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) and not self.is_chat else []
        self._overheads: dict[tuple[str, ...], int] = {}
        self._whole_shapes: set[tuple[Any, ...]] = set()
        self._words = _WordCosts(tokenizer)

    def render(self, chat: Chat, closed: bool = False) -> str:
        """The text that a reply continues, or with `closed` a conversation that is over."""
        return self._markup.prompt(chat.messages) if self.is_marked(chat.messages) else self._wrapped(chat, closed)

    def _wrapped(self, chat: Chat, closed: bool = False) -> str:
        if not self.is_chat:
            return "\n\n".join(message["content"] for message in chat.messages)
        messages = [_styled(each, *self._call_style) if each.get("tool_calls") else each for each in chat.messages]
        return self._applied(messages, chat.variables, closed)

    def _applied(self, messages: list[Message], variables: dict[str, Any], closed: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not closed, **(self.variables | variables)
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise BadRow(f"the model's chat template refuses these messages ({roles}): {error}") from None

    def is_marked(self, messages: list[Message]) -> bool:
        """Whether the first user's message is a whole prompt, with chat markers of its own."""
        first = messages[0] if len(messages) == 1 or messages[0]["role"] != "system" else messages[1]
        return self.is_chat and first["role"] == "user" and self._markup.is_in(str(first["content"]))

    @cached_property
    def _markup(self) -> Markup:
        before = after = closing = ""
        with suppress(BadRow):  # the template needs more than this, which the rows may have
            asked = [{"role": "user", "content": _MARK}]
            before, _, after = self._applied(asked, {}, False).partition(_MARK)
            closing = self._applied(asked, {}, True).partition(_MARK)[2]
        return Markup(self.tokenizer, before, after, closing if after.startswith(closing) and after != closing else "")

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """The arguments of `_styled` with which this template writes a call."""
        for style in ((False, False), (True, False), (False, True), (True, True)):
            reply = _styled({"role": "assistant", "content": "", "tool_calls": [_CALL]}, *style)
            with suppress(BadRow):
                text = self._applied([{"role": "user", "content": "?"}, reply], {}, True)
                if _MARK in text and str({"x": _MARK}) not in text:
                    return style
        return False, False

    @cached_property
    def has_other_reasoning_markup(self) -> bool:
        source = str(self.tokenizer.chat_template)
        return self.is_chat and "<think>" not in source and bool(_READS_REASONING.search(source))

    def require_whole(self, chat: Chat) -> None:
        """Templates pass over what they do not know, such as tools or a second system message."""
        self._require_tools(chat)
        shape = tuple(
            [(each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in chat.messages]
        )
        if shape in self._whole_shapes or self.is_marked(chat.messages):
            return
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"{_MARK}x{len(marks)}x"] = what
            return text

        messages = []
        for message in chat.messages:
            messages.append(message | {"content": message["content"] and mark(f"a {message['role']} message")})
            if calls := message.get("tool_calls"):
                functions = [call["function"] | {"arguments": {"x": mark("a tool call")}} for call in calls]
                messages[-1]["tool_calls"] = [c | {"function": f} for c, f in zip(calls, functions, strict=True)]
        rendered = self._wrapped(chat._replace(messages=messages))
        if lost := next((what for text, what in marks.items() if text not in rendered), None):
            raise BadRow(f"the model's chat template leaves {lost} out of this prompt. Remove it, or use another model")
        self._whole_shapes.add(shape)

    def _require_tools(self, chat: Chat) -> None:
        if "tools" not in chat.variables or (self.is_chat and "tools" in str(self.tokenizer.chat_template)):
            return
        described = "".join(message["content"] for message in chat.messages)
        for tool in chat.variables["tools"]:
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if not isinstance(function, dict) or str(function.get("name")) not in described:
                raise BadRow(
                    "the model's chat template has no place for tools. Describe them in the system prompt, or keep "
                    """them for rewards alone: --columns '{"tools": "reward_tools"}'"""
                )

    def tokenize(self, texts: list[str]) -> list[tuple[int, ...]]:
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [tuple(ids if ids[:1] == self._bos else self._bos + ids) for ids in batch["input_ids"]]

    def encode(self, chat: Chat) -> tuple[int, ...]:
        return self.tokenize([self.render(chat)])[0]

    def most_tokens(self, chat: Chat, limit: int) -> float:
        """An upper bound on `len(encode(chat))` that costs no rendering: a token covers at least one byte.

        Where that is above `limit`, a closer one is counted word by word.
        """
        size, plain, has_brackets = 0, not chat.variables, False
        roles: tuple[str, ...] = ()
        for message in chat.messages:
            size += len(text) if (text := message["content"]).isascii() else most_bytes(text)
            roles += (message["role"],)
            plain = plain and len(message) == 2
            has_brackets = has_brackets or "<" in text or "[" in text  # as every chat marker has
        if not plain or (has_brackets and self.is_marked(chat.messages)):
            self.require_whole(chat)
            return float("inf")
        if (overhead := self._overheads.get(roles)) is None:
            skeleton = Chat([{"role": role, "content": "x"} for role in roles], None, {})
            self.require_whole(skeleton)
            overhead = self._overheads[roles] = len(self.encode(skeleton)) + _SEAM_TOKENS * len(roles)
        if limit < size + overhead and size <= self.most_chars(limit):
            size = sum([self._words.most_tokens(message["content"]) for message in chat.messages])
        return size + overhead

    @staticmethod
    def most_chars(tokens: int) -> int:
        """Text longer than this cannot fit, so a huge row is dropped without being tokenised."""
        return tokens * _LONGEST_TOKEN_CHARS


def _styled(reply: Message, arguments_as_text: bool, no_empty_text: bool) -> Message:
    """DeepSeek's templates take a call as OpenAI's API writes it."""
    calls = [with_arguments_as_text(call) for call in reply["tool_calls"]] if arguments_as_text else reply["tool_calls"]
    return reply | {"tool_calls": calls} | ({"content": None} if no_empty_text and not reply["content"] else {})


class _WordCosts(dict[str, int]):
    """The tokens of a space and the word after it. Tokenizers split there, so a word costs the same everywhere."""

    def __init__(self, tokenizer: Any) -> None:
        self._encode = partial(tokenizer.encode, add_special_tokens=False)

    def most_tokens(self, text: str) -> int:
        first, *others = text.split(" ")
        return most_bytes(first) + sum(map(self.__getitem__, others))

    def __missing__(self, word: str) -> int:
        if len(self) >= _MOST_WORDS or not _WORD.fullmatch(word):  # numbers and the like are too many to remember
            return 1 + most_bytes(word)
        self[word] = len(self._encode(f"a {word}")) - len(self._encode("a"))
        return self[word]


def most_bytes(text: str) -> int:
    """Tokenizers may normalise text first, which can lengthen it."""
    if text.isascii():
        return len(text)
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        raise BadRow(f"the text has a broken character, {text[error.start]!a}") from None

"""Renders a conversation to the token ids that the model continues."""

import logging
import re
import unicodedata
from functools import partial
from typing import Any

import jinja2

from rlft.arguments.checkpoint import adds_bos
from rlft.arguments.data import TemplateArguments, text_or_file
from rlft.data.layouts import BadRow, Chat

logger = logging.getLogger(__name__)

# Tokens that a message may gain where its text meets the template's.
_SEAM_TOKENS = 4
_LONGEST_TOKEN_CHARS = 256
_WORD = re.compile(r"[A-Za-z]{1,20}[.,:?]?")
_MOST_WORDS = 2**16


class Template:
    """The tokenizer's chat template with the run's variables; for a base model, the texts joined by blank lines."""

    def __init__(self, data: TemplateArguments, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.system = text_or_file(data.system, "--system")
        self.is_chat = data.use_chat_template and bool(tokenizer.chat_template)
        self.variables = data.variables
        for name in self.variables:
            if not self.is_chat or name not in str(tokenizer.chat_template):
                logger.warning("%s has no effect: the prompts are not rendered by a template that reads it.", name)
        # A chat template writes its own BOS. Plain text gets one if the tokenizer would add it.
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) and not self.is_chat else []
        self._overheads: dict[tuple[str, ...], int] = {}
        self._words = _WordCosts(tokenizer)

    def render(self, chat: Chat, closed: bool = False) -> str:
        """The text that a reply continues, or with `closed` a conversation that is over."""
        if not self.is_chat:
            return "\n\n".join(message["content"] for message in chat.messages)
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages, tokenize=False, add_generation_prompt=not closed, **(self.variables | chat.variables)
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in chat.messages[:8])
            raise BadRow(f"the model's chat template refuses these messages ({roles}): {error}") from None

    def tokenize(self, texts: list[str]) -> list[tuple[int, ...]]:
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [tuple(ids if ids[:1] == self._bos else self._bos + ids) for ids in batch["input_ids"]]

    def encode(self, chat: Chat) -> tuple[int, ...]:
        return self.tokenize([self.render(chat)])[0]

    def most_tokens(self, chat: Chat, limit: int) -> float:
        """An upper bound on `len(encode(chat))` that costs no rendering: a token covers at least one byte.

        Where that is above `limit`, a closer one is counted word by word.
        """
        size, plain = 0, not chat.variables
        for message in chat.messages:
            size += _most_bytes(message["content"])
            plain = plain and len(message) == 2
        if not plain:
            return float("inf")
        roles = tuple([message["role"] for message in chat.messages])
        if roles not in self._overheads:
            skeleton = Chat([{"role": role, "content": "x"} for role in roles], None, {})
            self._overheads[roles] = len(self.encode(skeleton)) + _SEAM_TOKENS * len(roles)
        if limit < size + self._overheads[roles] and size <= self.most_chars(limit):
            size = sum([self._words.most_tokens(message["content"]) for message in chat.messages])
        return size + self._overheads[roles]

    @staticmethod
    def most_chars(tokens: int) -> int:
        """Text longer than this cannot fit, so a huge row is dropped without being tokenised."""
        return tokens * _LONGEST_TOKEN_CHARS


class _WordCosts(dict[str, int]):
    """The tokens of a space and the word after it. Tokenizers split there, so a word costs the same everywhere."""

    def __init__(self, tokenizer: Any) -> None:
        self._encode = partial(tokenizer.encode, add_special_tokens=False)

    def most_tokens(self, text: str) -> int:
        first, *others = text.split(" ")
        return _most_bytes(first) + sum(map(self.__getitem__, others))

    def __missing__(self, word: str) -> int:
        if len(self) >= _MOST_WORDS or not _WORD.fullmatch(word):  # numbers and the like are too many to remember
            return 1 + _most_bytes(word)
        self[word] = len(self._encode(f"a {word}")) - len(self._encode("a"))
        return self[word]


def _most_bytes(text: str) -> int:
    """Tokenizers may normalise text first, which can lengthen it."""
    if text.isascii():
        return len(text)
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        raise BadRow(f"the text has a broken character, {text[error.start]!a}") from None

"""Renders a conversation to the token ids that the model continues."""

import logging
import unicodedata
from typing import Any

import jinja2

from rlft.arguments.checkpoint import adds_bos
from rlft.arguments.data import TemplateArguments, text_or_file
from rlft.data.layouts import BadRow, Chat

logger = logging.getLogger(__name__)

# Tokens that a message may gain where its text meets the template's.
_SEAM_TOKENS = 4
_LONGEST_TOKEN_CHARS = 256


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

    def most_tokens(self, chat: Chat) -> float:
        """An upper bound on `len(encode(chat))` that costs no rendering: a token covers at least one byte."""
        size, plain = 0, not chat.variables
        for message in chat.messages:
            text = message["content"]
            size += len(text) if text.isascii() else _most_bytes(text)
            plain = plain and len(message) == 2
        if not plain:
            return float("inf")
        roles = tuple([message["role"] for message in chat.messages])
        if roles not in self._overheads:
            skeleton = Chat([{"role": role, "content": "x"} for role in roles], None, {})
            self._overheads[roles] = len(self.encode(skeleton)) + _SEAM_TOKENS * len(roles)
        return size + self._overheads[roles]

    @staticmethod
    def most_chars(tokens: int) -> int:
        """Text longer than this cannot fit, so a huge row is dropped without being tokenised."""
        return tokens * _LONGEST_TOKEN_CHARS


def _most_bytes(text: str) -> int:
    """Tokenizers may normalise text first, which can lengthen it."""
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        raise BadRow(f"the text has a broken character, {text[error.start]!a}") from None

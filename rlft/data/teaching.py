"""What distillation reads from a row besides its prompt: the teacher's own prompt, and a written reply."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rlft.arguments.data import DataArguments
from rlft.data.examples import Encoder
from rlft.data.layouts import BadRow, Chat, read_chat
from rlft.data.prompt import Prompt
from rlft.data.prompts import PromptSet, Scan, select_rows
from rlft.data.replies import filled_columns, read_reply
from rlft.data.rows import Row, Rows
from rlft.data.sources import Source
from rlft.data.split import NO_PAST, Past
from rlft.data.splits import TRAINING_SPLITS
from rlft.data.template import Template
from rlft.errors import UserError

TEACHER_PROMPT = "teacher_prompt"


@dataclass(frozen=True)
class Replies:
    """How the dataset's replies end, and where they are cut."""

    stop_token_ids: Sequence[int]
    max_tokens: int


class _TeachingScan(Scan):
    def __init__(
        self, data: DataArguments, template: Template, max_tokens: int, replies: Replies | None, splits: tuple[str, ...]
    ) -> None:
        super().__init__(data, template, max_tokens, splits)
        self.replies = replies if splits == TRAINING_SPLITS else None  # held-out replies are always sampled
        self.encoder = Encoder(template, replies.stop_token_ids if replies else (), sys.maxsize)
        self.has_teacher_prompts = False

    def rows(self, source: Source, rng: np.random.Generator) -> Rows:
        for place, row in super().rows(source, rng):
            try:
                if self.replies and len(self._answered(row).reply or ()) > 2:
                    self.reply_ids(row)  # the template may have no place for its reasoning or tool calls
                chat = self.teacher_chat(row)
                fits = chat is None or self._fits(chat)
            except BadRow as error:
                self._skip(f"{place}: {error}.")
                continue
            self.has_teacher_prompts |= chat is not None
            self.overlong += not fits
            if fits:
                yield place, row

    def teacher_chat(self, row: Row) -> Chat | None:
        """The row's conversation, with the teacher's prompt as the last user message."""
        if not (columns := filled_columns(row, TEACHER_PROMPT)):
            return None
        text, chat = row[columns[0]], read_chat(row, self.template.system)
        asked = [place for place, message in enumerate(chat.messages) if message["role"] == "user"]
        if not isinstance(text, str) or not text.strip() or not asked:
            raise BadRow(f"column {TEACHER_PROMPT!r} must hold text that replaces a user message, not {text!r:.80}")
        chat.messages[asked[-1]] |= {"content": text}
        return chat

    def reply_ids(self, row: Row) -> tuple[int, ...] | None:
        """As if sampled: a reply that is cut gets no end token."""
        if self.replies is None:
            return None
        chat, limit = self._answered(row), self.replies.max_tokens
        assert chat.reply
        chat.reply["content"] = chat.reply["content"][: self.template.most_chars(limit)]
        return tuple(self.encoder.turn(chat)[1][:limit])

    def _answered(self, row: Row) -> Chat:
        prompt = read_chat(row, self.template.system)
        try:
            chat = read_reply(row, self.template.system)
        except BadRow as error:
            raise BadRow(f"{error}. Or train without the dataset's replies: --lmbda 1") from None
        if chat.messages != prompt.messages:
            raise BadRow("the reply must be one message that follows the row's prompt")
        return chat

    def _fits(self, chat: Chat) -> bool:
        template, limit = self.template, self.max_tokens
        if template.most_tokens(chat, limit) <= limit:
            return True
        text = template.render(chat)
        return len(text) <= template.most_chars(limit) and len(template.tokenize([text])[0]) <= limit


class TaughtPrompts(PromptSet):
    _scan: _TeachingScan

    @property
    def has_teacher_prompts(self) -> bool:
        return self._scan.has_teacher_prompts

    def _prompt(self, index: int) -> Prompt:
        prompt, scan = super()._prompt(index), self._scan
        try:
            chat, reply_ids = scan.teacher_chat(prompt.columns), scan.reply_ids(prompt.columns)
            return replace(prompt, teacher_ids=scan.template.encode(chat) if chat else None, reply_ids=reply_ids)
        except BadRow as error:
            raise UserError(f"{prompt.source}: {error}.") from None


def load_taught_prompts(
    data: DataArguments, tokenizer: Any, max_tokens: int, replies: Replies | None, past: Past = NO_PAST
) -> tuple[TaughtPrompts, TaughtPrompts | None]:
    """Like `load_prompts`. A row is dropped if either of its prompts has more than `max_tokens`."""
    new_scan = partial(_TeachingScan, data, Template(data, tokenizer), max_tokens, replies)
    return select_rows(TaughtPrompts, data, new_scan, past)

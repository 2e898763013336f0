"""Turns rows with written replies into token ids for TRL's collators. A prompt gets the same ids as in GRPO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rlft.arguments.data import DataArguments
from rlft.data.layouts import BadRow, Chat
from rlft.data.messages import is_trained
from rlft.data.prompts import Scan, Selection, select_rows
from rlft.data.reasoning import has_all_of, reply_text
from rlft.data.replies import REPLY_COLUMNS, read_pair, read_reply, read_scalar
from rlft.data.rows import Row
from rlft.data.sources import Source
from rlft.data.split import NO_PAST, Past
from rlft.data.template import Template, most_bytes
from rlft.errors import UserError

Example = dict[str, Any]
Encode = Callable[[Row], list[Example]]
UNTRAINED = -100
_PROBE = "A reply that no template has in it"


class _Overlong(Exception):
    pass


@dataclass
class Encoder:
    """One method for each kind of training. Each gives a row's examples."""

    template: Template
    stop_token_ids: Sequence[int]
    max_tokens: int
    every_turn: bool = True

    def sft(self, row: Row) -> list[Example]:
        """One sequence, unless the template rewrites a reply once it is history: then the next turn starts another."""
        chat = read_reply(row, self.template.system)
        last = self.turn(chat)  # first, since an overlong row fails here
        earlier = [
            self.turn(chat._replace(messages=chat.messages[:place], reply=message))
            for place, message in enumerate(chat.messages if self.every_turn else ())
            if place and message["role"] == "assistant" and is_trained(message)
        ]
        examples: list[Example] = []
        for prompt, reply in earlier + [last] * is_trained(chat.reply or {}):
            continues = examples and prompt[: len(examples[-1]["labels"])] == examples[-1]["input_ids"]
            labels = examples.pop()["labels"] if continues else []
            labels += [UNTRAINED] * (len(prompt) - len(labels)) + reply
            examples.append({"input_ids": prompt + reply, "labels": labels})
        if not examples:
            raise BadRow('no reply is left to train: they have "loss": false')
        return examples

    def dpo(self, row: Row) -> list[Example]:
        chosen, rejected = read_pair(row, self.template.system)
        if chosen.messages != rejected.messages:
            raise BadRow("the chosen and the rejected conversation must differ in their last message only")
        prompt, reply = self.turn(chosen)
        return [{"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": self.turn(rejected)[1]}]

    def kto(self, row: Row) -> list[Example]:
        label = read_scalar(row, "label", bool)
        prompt, reply = self.turn(read_reply(row, self.template.system))
        return [{"prompt_ids": prompt, "completion_ids": reply, "label": label}]

    def rm(self, row: Row) -> list[Example]:
        chosen, rejected = (self._ids(self._scored(chat)) for chat in read_pair(row, self.template.system))
        return [{"chosen_ids": chosen, "rejected_ids": rejected, "margin": read_scalar(row, "margin", float, 0.0)}]

    def turn(self, chat: Chat) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those that a model which gave this reply would have sampled."""
        self.template.require_whole(chat)
        prompt_text = self.template.render(chat)
        prompt = self._ids(prompt_text)
        if not prompt:
            raise BadRow("the model's tokenizer turns this prompt into no tokens")
        text = self._reply_text(chat, prompt_text)
        ids = self._ids(prompt_text + text)
        if ids[: len(prompt)] != prompt:  # a token spans the seam, which sampling could not produce
            ids = self._fitting(prompt + self.template.tokenizer.encode(text, add_special_tokens=False))
        return prompt, ids[len(prompt) :]

    def _reply_text(self, chat: Chat, prompt: str) -> str:
        closing, ending = self._endings
        text = reply_text(self.template, chat, prompt, closing)
        return text if text.endswith(self._stops) else text + ending

    def _scored(self, chat: Chat) -> str:
        """The conversation as a reward model reads it."""
        assert chat.reply
        self.template.require_whole(chat)
        if self.template.is_marked(chat.messages):
            return self.template.render(chat) + self._reply_text(chat, self.template.render(chat))
        if not has_all_of(chat.reply, whole := self._whole(chat)):
            raise BadRow("the chat template leaves out the reply's reasoning or tool calls. Remove them from the data")
        return whole

    def _whole(self, chat: Chat) -> str:
        assert chat.reply
        return self.template.render(chat._replace(messages=[*chat.messages, chat.reply]), closed=True)

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        tokenizer = self.template.tokenizer
        ids = sorted(self.stop_token_ids, key=lambda token: token != tokenizer.eos_token_id)
        if not (texts := tuple(filter(None, (tokenizer.decode([token]) for token in ids)))):
            raise UserError("The model declares no end token, so it cannot learn to stop. Set its eos_token.")
        return texts

    @cached_property
    def _endings(self) -> tuple[str, str]:
        """What the template writes after a reply, and that up to where sampling stops. Failing that, the end token."""
        probe = Chat([{"role": "user", "content": "x"}], None, {}, {"role": "assistant", "content": _PROBE})
        closing = self._whole(probe).partition(_PROBE)[2]
        ends = [closing.index(stop) + len(stop) for stop in self._stops if stop in closing]
        return closing, closing[: min(ends)] if ends else self._stops[0]

    def _ids(self, text: str) -> list[int]:
        if len(text) > self.template.most_chars(self.max_tokens):
            raise _Overlong
        most_bytes(text)  # refuses broken characters
        return self._fitting(list(self.template.tokenize([text])[0]))

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.max_tokens:
            raise _Overlong
        return ids


class _ExampleScan(Scan):
    """Spools each row's examples in place of the row."""

    limited = "row"
    reply_columns = REPLY_COLUMNS

    def __init__(self, data: DataArguments, encoder: Encoder, encode: Encode, splits: tuple[str, ...]) -> None:
        super().__init__(data, encoder.template, encoder.max_tokens, splits)
        self.encode = encode
        self.every_turn = encoder.every_turn and encode == encoder.sft

    def usable(self, source: Source, rng: np.random.Generator) -> list[int]:
        kept = []
        for place, row in self.rows(source, rng):
            self.columns.update(row)
            try:
                kept.append(self.keep(place, row, {"examples": self.encode(row)}, self.every_turn))
            except BadRow as error:
                self._skip(f"{place}: {error}.")
            except _Overlong:
                self.overlong += 1
        return kept


class Examples(Selection):
    def __getitem__(self, index: int) -> list[Example]:
        return self._row(index)[1]["examples"]


def load_examples(
    data: DataArguments, encoder: Encoder, encode: Encode, past: Past = NO_PAST
) -> tuple[Examples, Examples | None]:
    """The training and held-out rows, the same in every process."""
    return select_rows(Examples, data, partial(_ExampleScan, data, encoder, encode), past)

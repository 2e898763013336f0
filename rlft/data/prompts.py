"""Reads the datasets once, checks every row, and serves prompts by index in flat memory."""

import io
import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar, cast, overload

import numpy as np
from tqdm import tqdm

from rlft.arguments.data import DataArguments
from rlft.data.composing import composed
from rlft.data.layouts import BadRow, Message, has_prompt_column, read_chat, unread_columns
from rlft.data.messages import is_trained
from rlft.data.prompt import Prompt
from rlft.data.replies import read_reply
from rlft.data.rows import Row, Rows
from rlft.data.sources import Source
from rlft.data.split import NO_PAST, Past, Pool, Split, Table, divide, prompt_key
from rlft.data.splits import HELD_OUT_SPLITS, TRAINING_SPLITS
from rlft.data.template import Template
from rlft.errors import RunError, UserError

logger = logging.getLogger(__name__)

_S = TypeVar("_S", bound="Selection")
_TOKENIZE_CHARS = 2**18  # text tokenised in one call


class _Spool:
    """Rows in a nameless temporary file: random access for any format, and safe from edits during a long run."""

    def __init__(self) -> None:
        self._file = cast(io.BufferedRandom, tempfile.TemporaryFile(buffering=2**16))  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # without flushing, which fails again on a full disk
        self._ends, self.flush = array("q", [0]), self._file.flush

    def append(self, source: str, row: Row) -> int:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps((source, row))))
        return len(self._ends) - 2

    def __getitem__(self, index: int) -> tuple[str, Row]:
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class Selection:
    """The rows of a scan that fit, in the order of their files. They stay on disk."""

    def __init__(self, scan: "Scan", indices: np.ndarray, dropped: int, split: Split) -> None:
        self._scan, self._indices, self.dropped, self.split = scan, indices, dropped, split
        self.template, self.columns, self.has_references = scan.template, tuple(scan.columns), scan.has_references

    def __len__(self) -> int:
        return len(self._indices)

    def _row(self, index: int) -> tuple[str, Row]:
        return self._scan.spool[int(self._indices[index])]


class PromptSet(Selection, Sequence[Prompt]):
    """Each prompt is tokenised when it is read."""

    def most_tokens(self, exact_above: int) -> int:
        """No prompt is longer than this. It is the longest one's length if that exceeds `exact_above`."""
        template, most = self.template, 0
        for index in range(len(self)):
            chat = read_chat(self._row(index)[1], template.system)
            if (bound := template.most_tokens(chat, exact_above)) > most:
                most = max(most, int(bound) if bound <= exact_above else len(template.encode(chat)))
        return most

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self._prompt(i) for i in range(len(self))[index]]
        return self._prompt(index)

    def _prompt(self, index: int) -> Prompt:
        source, row = self._row(index)
        chat = read_chat(row, self.template.system)
        if not (token_ids := self.template.encode(chat)):
            raise UserError(
                f"{source}: the model's tokenizer turns this prompt into no tokens. Is it the right tokenizer?"
            )
        return Prompt(token_ids, chat.messages, row, source, chat.reference)


class Scan:
    """One pass over the datasets of --dataset or --val_dataset."""

    limited = "prompt"  # what `max_tokens` applies to
    reply_columns: tuple[str, ...] = ()  # those that may hold a reply to train on

    def __init__(self, data: DataArguments, template: Template, max_tokens: int, splits: tuple[str, ...]) -> None:
        self.data, self.template, self.max_tokens, self.splits = data, template, max_tokens, splits
        self.renames: dict[str, str] = data.columns or {}
        self.spool = _Spool()
        self.columns: Row = {}  # an ordered set
        self.renamed: set[str] = set()
        self.has_references = False  # whether any row has a gold answer
        self.overlong = self.skipped = 0
        self.first_problem = ""
        self._keys, self._aliases, self._turn_rows, self._turn_keys = array("Q"), array("Q"), array("q"), array("Q")
        self._bare_format = "\n\n".join(f"{{{name}}}" for name in data.formatted_columns) or None
        self._wanted: set[int] = set()  # if there are any, the only prompts to read

    def table(self, specs: Sequence[str], recorded: np.ndarray) -> Table:
        """Read the datasets. The `recorded` prompts are found even if an edit has moved them out of a #count sample."""
        rng, sources = np.random.default_rng(self.data.data_seed), [Source.parse(spec) for spec in specs]
        pools = [self._pool(source, rng) for source in sources]
        if self.skipped:
            logger.warning("Skipped %d unusable rows. The first: %s", self.skipped, self.first_problem)
        self._wanted = set(recorded[~np.isin(recorded, self._keys)].tolist())
        for source in sources:
            if source.count and self._wanted:
                self._copied(replace(source, count=None), rng)
        keys, aliases = np.asarray(self._keys), np.asarray(self._aliases or self._keys)
        return Table(keys, aliases, pools, np.asarray(self._turn_rows), np.asarray(self._turn_keys))

    def _pool(self, source: Source, rng: np.random.Generator) -> Pool:
        lost_before = self.overlong + self.skipped
        earlier, self.columns = self.columns, {}
        rows = self._copied(source, rng)
        if not len(rows):
            raise UserError(f"Dataset {source.name}: {self.why_empty()}")
        unread = unread_columns(self.columns, self.reply_columns)
        if names := ", ".join(name for name in unread if name not in self.data.formatted_columns):
            logger.info(
                "Columns of %s that the model does not see, and only rewards can read: %.500s", source.name, names
            )
        self.columns = earlier | self.columns
        lost = self.overlong + self.skipped - lost_before
        return Pool(rows, self._ranks(len(rows), rng), source.count - lost if source.count else len(rows))

    def _copied(self, source: Source, rng: np.random.Generator) -> np.ndarray:
        try:
            rows = self.usable(source, rng)
            self.spool.flush()
        except OSError as error:
            raise RunError(f"Cannot copy {source.name} to {tempfile.gettempdir()} ({error}). Set TMPDIR.") from None
        return np.sort(np.asarray(rows, dtype=np.int64))

    def _ranks(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(count) if self.data.dataset_shuffle else np.arange(count)

    def keep(self, place: str, row: Row, content: Row, every_turn: bool = False) -> int:
        """Spool `content` in place of the row. With `every_turn` the replies in its history are trained too."""
        messages = self._own_prompt(row)
        index = self._spooled(place, row, content, messages)
        for end, message in enumerate(messages if every_turn else ()):
            if end and message["role"] == "assistant" and is_trained(message):
                self._turn_rows.append(index)
                self._turn_keys.append(prompt_key(messages[:end], row))
        return index

    def _own_prompt(self, row: Row) -> list[Message]:
        """Without what --system and --prompt_format add, so that it is the same in every run on these rows."""
        row = composed(row, self._bare_format)
        try:
            return read_chat(row, None).messages
        except BadRow:  # a preference row may have it only inside its replies
            return read_reply(row, None).messages

    def _spooled(self, place: str, row: Row, content: Row, prompt: list[Message]) -> int:
        self._keys.append(prompt_key(prompt, row))
        if system := self.template.system:
            has_it = prompt[0]["role"] == "system" and prompt[0]["content"].strip() == system.strip()
            other = prompt[1:] if has_it else [{"role": "system", "content": system}, *prompt]
            self._aliases.append(prompt_key(other, row))
        return self.spool.append(place, content)

    def usable(self, source: Source, rng: np.random.Generator) -> Sequence[int]:
        """Spool indices of the source's chosen rows that give a prompt which fits."""
        kept = array("q")
        unsure: dict[int, str] = {}  # rendered prompts that may be too long
        unsure_chars, template, limit = 0, self.template, self.max_tokens
        for place, row in self.rows(source, rng):
            try:
                chat = read_chat(row, template.system)
                text = None if template.most_tokens(chat, limit) <= limit else template.render(chat)
            except BadRow as error:
                self._skip(f"{place}: {error}.")
                continue
            self.columns.update(row)
            self.has_references |= chat.reference is not None
            own = self._own_prompt(row) if template.system or self._bare_format else chat.messages
            index = self._spooled(place, row, row, own)
            if text is None:
                kept.append(index)
            elif len(text) <= template.most_chars(limit):
                unsure[index] = text
                unsure_chars += len(text)
            else:
                self.overlong += 1
            if unsure_chars > _TOKENIZE_CHARS:
                kept.extend(self._fitting(unsure))
                unsure, unsure_chars = {}, 0
        kept.extend(self._fitting(unsure))
        return kept

    def rows(self, source: Source, rng: np.random.Generator) -> Rows:
        def read() -> Rows:
            return source.rows(self.splits, lambda names: has_prompt_column(self.renames.get(n, n) for n in names))

        rows = read()
        if source.count:
            rows = compress(rows, self._ranks(sum(1 for _ in read()), rng) < source.count)
        if self.renames or self.data.prompt_format:
            rows = ((place, composed(self._rename(row), self.data.prompt_format)) for place, row in rows)
        if self._wanted:
            rows = (each for each in rows if self._is_wanted(each[1]))
        return iter(tqdm(rows, source.name, unit=" rows", delay=3, disable=None))

    def _is_wanted(self, row: Row) -> bool:
        try:
            return prompt_key(self._own_prompt(row), row) in self._wanted
        except BadRow:
            return False

    def _rename(self, row: Row) -> Row:
        moved = {self.renames[name]: value for name, value in row.items() if name in self.renames}
        self.renamed.update(self.renames.keys() & row.keys())
        return {name: value for name, value in row.items() if name not in self.renames} | moved

    def _skip(self, problem: str) -> None:
        if self.data.strict:
            raise UserError(problem) from None
        self.skipped += 1
        self.first_problem = self.first_problem or problem

    def _fitting(self, texts: dict[int, str]) -> list[int]:
        encoded = self.template.tokenize(list(texts.values())) if texts else []
        kept = [index for index, ids in zip(texts, encoded, strict=True) if len(ids) <= self.max_tokens]
        self.overlong += len(texts) - len(kept)
        return kept

    def why_empty(self) -> str:
        if self.overlong:
            return f"every {self.limited} has more than {self.max_tokens} tokens. Raise --max_length."
        return f"no row is usable. The first: {self.first_problem}" if self.skipped else "it has no rows."


def load_prompts(
    data: DataArguments, tokenizer: Any, max_prompt_length: int, past: Past = NO_PAST
) -> tuple[PromptSet, PromptSet | None]:
    """The training and held-out prompts, the same in every process. Without --dataset the first set is empty."""
    limit = min(max_prompt_length, data.max_length or max_prompt_length)
    return select_rows(PromptSet, data, partial(Scan, data, Template(data, tokenizer), limit), past)


def select_rows(
    kind: type[_S], data: DataArguments, new_scan: Callable[[tuple[str, ...]], Scan], past: Past
) -> tuple[_S, _S | None]:
    scan, named_scan, nothing = new_scan(TRAINING_SPLITS), new_scan(HELD_OUT_SPLITS), Split().scored
    recorded = past.split.scored if past.split and past.is_binding else nothing
    table = scan.table(data.dataset, nothing if data.val_dataset else recorded)
    named = named_scan.table(data.val_dataset, recorded) if data.val_dataset else None
    if unknown := sorted(scan.renames.keys() - scan.renamed - named_scan.renamed):
        columns = list(scan.columns | named_scan.columns)
        raise UserError(f"--columns renames {unknown[0]!r}, but no dataset has it. The columns are {columns}.")
    train, scored, split = divide(table, named, data.split_dataset_ratio, past)
    held_out = kind(named_scan if named else scan, scored, named_scan.overlong, split)
    return kind(scan, train, scan.overlong, split), held_out if len(scored) else None

"""Reads the datasets once, checks every row, and serves prompts by index in flat memory."""

import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np
from tqdm import tqdm

from rlft.arguments.data import DataArguments
from rlft.data.files import Row, Rows
from rlft.data.layouts import BadRow, has_prompt_column, read_chat
from rlft.data.prompt import Prompt
from rlft.data.sources import HELD_OUT_SPLITS, TRAINING_SPLITS, Source
from rlft.data.template import Template
from rlft.errors import RunError, UserError

logger = logging.getLogger(__name__)

_TOKENIZE_CHARS = 2**18  # text tokenised in one call


class _Spool:
    """Rows in a nameless temporary file: random access for any format, and safe from edits during a long run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def append(self, source: str, row: Row) -> int:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps((source, row))))
        return len(self._ends) - 2

    def flush(self) -> None:
        self._file.flush()

    def __getitem__(self, index: int) -> tuple[str, Row]:
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class Selection(NamedTuple):
    """Some of the rows in a scan's spool."""

    scan: "Scan"
    indices: np.ndarray
    dropped: int


class PromptSet(Sequence[Prompt]):
    """Prompts that fit, in the order of their files. Each is tokenised when it is read."""

    def __init__(self, scan: "Scan", indices: np.ndarray, dropped: int) -> None:
        self._spool, self.template, self._indices = scan.spool, scan.template, indices
        self.columns = tuple(scan.columns)
        self.has_references = scan.has_references  # whether any row has a gold answer
        self.dropped = dropped  # overlong prompts

    def __len__(self) -> int:
        return len(self._indices)

    def most_tokens(self, exact_above: int) -> int:
        """No prompt is longer than this. It is the longest one's length if that exceeds `exact_above`."""
        template, most = self.template, 0
        for index in self._indices.tolist():
            chat = read_chat(self._spool[index][1], template.system)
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
        source, row = self._spool[int(self._indices[index])]
        chat = read_chat(row, self.template.system)
        if not (token_ids := self.template.encode(chat)):
            raise UserError(
                f"{source}: the model's tokenizer turns this prompt into no tokens. Is it the right tokenizer?"
            )
        return Prompt(token_ids, chat.messages, row, source, chat.reference)


class Scan:
    """One pass over the datasets of --dataset or --val_dataset."""

    limited = "prompt"  # what `max_tokens` applies to

    def __init__(self, data: DataArguments, template: Template, max_tokens: int, splits: tuple[str, ...]) -> None:
        self.data, self.template, self.max_tokens, self.splits = data, template, max_tokens, splits
        self.renames: dict[str, str] = data.columns or {}
        self.spool = _Spool()
        self.columns: Row = {}  # an ordered set
        self.renamed: set[str] = set()
        self.has_references = False
        self.overlong = 0
        self.skipped = 0
        self.first_problem = ""

    def usable(self, source: Source, rng: np.random.Generator) -> np.ndarray:
        """Spool indices of the source's chosen rows that give a prompt which fits."""
        kept = array("q")
        unsure: dict[int, str] = {}  # rendered prompts that may be too long
        unsure_chars = 0
        for place, row in self.rows(source, rng):
            try:
                chat = read_chat(row, self.template.system)
                fits = self.template.most_tokens(chat, self.max_tokens) <= self.max_tokens
                text = None if fits else self.template.render(chat)
            except BadRow as error:
                self._skip(f"{place}: {error}.")
                continue
            self.columns.update(row)
            self.has_references |= chat.reference is not None
            index = self.spool.append(place, row)
            if text is None:
                kept.append(index)
            elif len(text) <= self.template.most_chars(self.max_tokens):
                unsure[index] = text
                unsure_chars += len(text)
            else:
                self.overlong += 1
            if unsure_chars > _TOKENIZE_CHARS:
                kept.extend(self._fitting(unsure))
                unsure, unsure_chars = {}, 0
        kept.extend(self._fitting(unsure))
        self.spool.flush()
        return np.sort(np.asarray(kept, dtype=np.int64))

    def rows(self, source: Source, rng: np.random.Generator) -> Rows:
        for place, row in tqdm(self._chosen(source, rng), source.name, unit=" rows", delay=3, disable=None):
            yield place, self._rename(row) if self.renames else row

    def _chosen(self, source: Source, rng: np.random.Generator) -> Rows:
        def read() -> Rows:
            return source.rows(self.splits, lambda names: has_prompt_column(self.renames.get(n, n) for n in names))

        if source.count is None:
            return read()
        chosen = _choose(sum(1 for _ in read()), source.count, rng, self.data.dataset_shuffle)
        return (row for row, is_chosen in zip(read(), chosen, strict=False) if is_chosen)

    def _rename(self, row: Row) -> Row:
        moved = {self.renames[name]: value for name, value in row.items() if name in self.renames}
        self.renamed.update(self.renames.keys() & row.keys())
        return {name: value for name, value in row.items() if name not in self.renames} | moved

    def _skip(self, problem: str) -> None:
        if self.data.strict:
            raise UserError(problem) from None
        self.skipped += 1
        self.first_problem = self.first_problem or problem

    def _fitting(self, texts: dict[int, str]) -> Iterator[int]:
        encoded = self.template.tokenize(list(texts.values())) if texts else []
        for index, token_ids in zip(texts, encoded, strict=True):
            if len(token_ids) <= self.max_tokens:
                yield index
            else:
                self.overlong += 1

    def why_empty(self) -> str:
        if self.overlong:
            return f"every {self.limited} has more than {self.max_tokens} tokens. Raise --max_length."
        return f"no row is usable. The first: {self.first_problem}" if self.skipped else "it has no rows."


def _choose(total: int, count: int, rng: np.random.Generator, at_random: bool) -> np.ndarray:
    """A mask of `count` places out of `total`."""
    mask = np.zeros(total, dtype=bool)
    mask[:count] = True
    return rng.permutation(mask) if at_random else mask


def _load(scan: Scan, specs: Sequence[str], held_out_share: float) -> tuple[Selection, Selection | None]:
    rng = np.random.default_rng(scan.data.data_seed)
    kept, held_out = [], []
    for source in [Source.parse(spec) for spec in specs]:
        lost_before = scan.overlong + scan.skipped
        try:
            rows = scan.usable(source, rng)
        except OSError as error:
            raise RunError(f"Cannot copy {source.name} to {tempfile.gettempdir()} ({error}). Set TMPDIR.") from None
        if not len(rows):
            raise UserError(f"Dataset {source.name}: {scan.why_empty()}")
        count = max(1, int(len(rows) * held_out_share)) if held_out_share else 0
        if count == len(rows):
            raise UserError(f"Dataset {source.name} has one row, so --split_dataset_ratio leaves none to train on.")
        is_held_out = ~_choose(len(rows), len(rows) - count, rng, scan.data.dataset_shuffle)
        held_out.append(rows[is_held_out])
        # A count beyond the dataset's size repeats rows, after the split so that no held-out row is trained on.
        lost = scan.overlong + scan.skipped - lost_before
        kept.append(np.resize(rows[~is_held_out], (source.count - lost if source.count else len(rows)) - count))
    if scan.skipped:
        logger.warning("Skipped %d unusable rows. The first: %s", scan.skipped, scan.first_problem)
    return (
        Selection(scan, np.concatenate(kept), scan.overlong),
        Selection(scan, np.concatenate(held_out), 0) if held_out_share else None,
    )


def load_prompts(data: DataArguments, tokenizer: Any, max_prompt_length: int) -> tuple[PromptSet, PromptSet | None]:
    """The training and held-out prompts, the same in every process. Without --dataset the first set is empty."""
    limit = min(max_prompt_length, data.max_length or max_prompt_length)
    train, held_out = select_rows(data, partial(Scan, data, Template(data, tokenizer), limit))
    return PromptSet(*train), PromptSet(*held_out) if held_out else None


def select_rows(data: DataArguments, new_scan: Callable[[tuple[str, ...]], Scan]) -> tuple[Selection, Selection | None]:
    scan, held_out_scan = new_scan(TRAINING_SPLITS), new_scan(HELD_OUT_SPLITS)
    train, held_out = Selection(scan, np.arange(0), 0), None
    if data.dataset:
        train, held_out = _load(scan, data.dataset, data.split_dataset_ratio)
    if data.val_dataset:
        held_out, _ = _load(held_out_scan, data.val_dataset, 0)
    if unknown := sorted(scan.renames.keys() - scan.renamed - held_out_scan.renamed):
        columns = list(scan.columns | held_out_scan.columns)
        raise UserError(f"--columns renames {unknown[0]!r}, but no dataset has it. The columns are {columns}.")
    return train, held_out

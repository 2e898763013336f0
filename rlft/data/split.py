"""Which rows are trained on and which are held out. A row is known by its prompt, so no edit or copy moves it."""

import base64
import json
import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rlft.checkpoints.saved import HELD_OUT
from rlft.data.layouts import Message
from rlft.data.rows import Row
from rlft.errors import UserError
from rlft.files import read_json

logger = logging.getLogger(__name__)

_KEY = np.dtype("<u8")
_no_keys = partial(np.empty, 0, _KEY)
_LISTS = ("scored", "held_out", "trained")


def prompt_key(messages: Sequence[Message], row: Row) -> int:
    """Checkpoints keep these, so the formula is fixed. An environment writes its own prompt, from `env_config`."""
    texts: list[str] = []
    for message in messages:
        texts += message["role"], message["content"].strip()
    if task := row.get("env_config"):
        texts.append(task if isinstance(task, str) else json.dumps(task, sort_keys=True, default=str))
    return xxhash.xxh3_64_intdigest("\0".join(texts).encode("utf-8", "surrogatepass"))


@dataclass(frozen=True, eq=False)
class Split:
    """The keys of a run's prompts. `held_out` and `trained` include those of the runs that it started from."""

    scored: np.ndarray = field(default_factory=_no_keys)  # one for each row of an evaluation, in order
    held_out: np.ndarray = field(default_factory=_no_keys)
    trained: np.ndarray = field(default_factory=_no_keys)
    since: int = 0  # evaluations before this step scored other rows
    by_position: bool = False  # as rlft 0.1 drew it, which may have put a prompt on both sides

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {name: base64.b64encode(getattr(self, name).astype(_KEY)).decode() for name in _LISTS}

    @classmethod
    def read(cls, folder: Path) -> "Split | None":
        if not (path := folder / HELD_OUT).exists():
            return None
        saved = read_json(path)
        try:
            keys = {name: np.frombuffer(base64.b64decode(saved[name], validate=True), _KEY) for name in _LISTS}
            return cls(**keys, since=int(saved["since"]), by_position=bool(saved["by_position"]))
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Copy it from the run's other checkpoints.") from None


class Past(NamedTuple):
    """What a checkpoint has settled about the rows."""

    split: Split | None = Split()  # None if its run recorded none, and drew its rows by position
    is_binding: bool = False  # exactly its rows are scored, and no others are drawn
    next_step: int = 0  # the first that it has not taken


NO_PAST = Past()


class Pool(NamedTuple):
    """The usable rows of one dataset."""

    rows: np.ndarray
    ranks: np.ndarray  # a permutation; the highest are held out first
    size: int  # which is more than there are rows if #count repeats them

    def without(self, is_left_out: np.ndarray) -> np.ndarray:
        """Rows repeat only after the split, so that no copy of a held-out one is trained on."""
        kept = self.rows[~is_left_out]
        return np.resize(kept, self.size - int(is_left_out.sum())) if len(kept) else kept


@dataclass
class Table:
    """The rows of --dataset or of --val_dataset, each as a number."""

    keys: np.ndarray  # by row
    aliases: np.ndarray  # by row, the key that it has when --system is written into it, or taken out of it
    pools: list[Pool]
    turn_rows: np.ndarray  # a row is here for each earlier turn that it trains too
    turn_keys: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return _joined([np.resize(pool.rows, pool.size) for pool in self.pools])

    def asks(self, keys: np.ndarray) -> np.ndarray:
        """By row, whether its prompt is one of these."""
        return _among(self.keys, keys) | _among(self.aliases, keys)

    def touches(self, keys: np.ndarray) -> np.ndarray:
        """By row, whether training on it trains on one of these prompts."""
        found = self.asks(keys)
        found[self.turn_rows[_among(self.turn_keys, keys)]] = True
        return found

    def keys_trained_by(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.keys[rows], self.turn_keys[_among(self.turn_rows, rows)]])


class Division(NamedTuple):
    train: np.ndarray
    scored: np.ndarray  # rows of --val_dataset if there is one, or else of --dataset
    split: Split


def divide(table: Table, named: Table | None, ratio: float, past: Past) -> Division:
    """`named` is --val_dataset. A prompt that a checkpoint has put on one side stays there."""
    known = past.split
    division = _by_position(table, named, ratio) if past.is_binding and (not known or known.by_position) else None
    if division is None or (known and not _is_same(division.split, known)):
        division = _by_content(table, named, ratio, past)
    if known:
        is_same_set = np.array_equal(division.split.scored, known.scored)
        since = known.since if is_same_set else past.next_step
        division = division._replace(split=replace(division.split, since=since))
    if seen := _among(division.split.scored, division.split.trained).sum():
        logger.warning("%d held-out rows have a prompt that the model is or was trained on, which flatters it.", seen)
    return division


def _is_same(one: Split, other: Split) -> bool:
    return all(np.array_equal(getattr(one, name), getattr(other, name)) for name in _LISTS)


def _share(count: int, ratio: float) -> int:
    """At least one, if that leaves one to train on."""
    return max(0, min(max(1, int(count * ratio)), count - 1)) if ratio else 0


def _by_position(table: Table, named: Table | None, ratio: float) -> Division:
    drawn = [(pool, pool.ranks >= len(pool.rows) - _share(len(pool.rows), ratio)) for pool in table.pools]
    train = _joined([pool.without(is_drawn) for pool, is_drawn in drawn])
    scored = named.rows if named else _joined([pool.rows[is_drawn] for pool, is_drawn in drawn])
    keys = (named or table).keys[scored]
    return Division(train, scored, Split(keys, _set(keys), _set(table.keys_trained_by(train)), by_position=True))


def _by_content(table: Table, named: Table | None, ratio: float, past: Past) -> Division:
    known, holder = past.split or Split(), named or table
    drawn = () if past.is_binding else _draw(table, ratio, known)
    held_out = _set(known.held_out, *drawn, *([named.keys[named.rows]] if named else []))
    is_left_out = table.touches(held_out)
    train = _joined([pool.without(is_left_out[pool.rows]) for pool in table.pools])
    offered = _joined([pool.rows for pool in table.pools])
    if past.is_binding:
        scored = _recorded(holder, known.scored)
    elif named:
        scored = _unseen(named, known)
    else:
        unseen = held_out[~_among(held_out, known.trained)] if ratio else _no_keys()
        scored = offered[_among(table.keys[offered], unseen)]
    if ratio and not len(scored):
        raise UserError(_why_none_is_held_out(table, known))
    if table.pools and not len(train):
        raise UserError(
            "No row is left to train on: every prompt of --dataset is in --val_dataset, or was held out by the "
            "checkpoint that the run starts from. Hold out other rows, or a share with --split_dataset_ratio."
        )
    if count := is_left_out[offered].sum() - (0 if named else _among(scored, offered).sum()):
        logger.warning("%d rows of --dataset are left out of training, because their prompts are held out.", count)
    if named and (count := len(named.rows) - len(scored)) > 0:
        reason = "the run keeps the set that it had" if past.is_binding else "the checkpoint was trained on them"
        logger.warning("%d rows of --val_dataset are not scored, because %s.", count, reason)
    trained = _set(known.trained, table.keys_trained_by(train))
    return Division(train, scored, Split(holder.keys[scored], held_out, trained))


def _unseen(named: Table, known: Split) -> np.ndarray:
    if not len(rows := named.rows[~named.asks(known.trained)[named.rows]]):
        raise UserError(
            "The checkpoint's run has trained on every prompt of --val_dataset. Give unseen rows, or none. "
            "To score these all the same, use `rlft infer`."
        )
    return rows


def _draw(table: Table, ratio: float, known: Split) -> Iterator[np.ndarray]:
    """From each dataset, its share of the distinct prompts that have no side yet."""
    settled = np.concatenate([known.held_out, known.trained])
    for pool in table.pools if ratio else ():
        keys, firsts = np.unique(table.keys[pool.rows], return_index=True)
        is_open = ~_among(keys, settled)
        keys = keys[is_open][np.argsort(-pool.ranks[firsts[is_open]])]
        yield keys[: _share(len(keys), ratio)]
        settled = np.concatenate([settled, keys])


def _recorded(table: Table, keys: np.ndarray) -> np.ndarray:
    """The rows with these keys, in their order, on which the seeds of an evaluation depend."""
    rows = np.concatenate([listed := table.rows, np.setdiff1d(np.flatnonzero(_among(table.keys, keys)), listed)])
    rows = rows[_among(table.keys[rows], keys)]
    by_key: dict[int, deque[int]] = defaultdict(deque)
    for row, key in zip(rows.tolist(), table.keys[rows].tolist(), strict=True):
        by_key[key].append(row)
    found = [by_key[key].popleft() for key in keys.tolist() if by_key[key]]
    if len(keys) and not found:
        raise UserError(f"None of the {len(keys):,} rows that the run held out is in the data now. Put them back.")
    if len(found) < len(keys):
        logger.warning(
            "%d of the run's %d held-out rows are gone or unusable now. Scores on the others cannot be compared "
            "with its earlier scores.",
            len(keys) - len(found),
            len(keys),
        )
    return np.array(found, np.int64)


def _why_none_is_held_out(table: Table, known: Split) -> str:
    if _among(table.keys, known.trained).any():
        return (
            "--split_dataset_ratio finds no row to hold out: the checkpoint's run has trained on these prompts. "
            "Give unseen rows as --val_dataset, or set --split_dataset_ratio 0."
        )
    return (
        "The dataset has one prompt, and equal prompts stay on one side, so --split_dataset_ratio leaves none to "
        "train on. Set it to 0. If a scheduler or an environment tells the rows apart, give each its own env_config."
    )


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _set(*parts: np.ndarray) -> np.ndarray:
    """Sorted and distinct. On a million keys, np.unique's hashing takes many times as long."""
    keys = np.sort(np.concatenate(parts))
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """np.isin, without its np.unique."""
    if not len(others := np.sort(others)):
        return np.zeros(len(values), bool)
    return others.take(others.searchsorted(values), mode="clip") == values

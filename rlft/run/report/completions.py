"""Pick groups from a run's `completions.jsonl`. It is sorted by step, so a file of any size takes a few seeks."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import IO, Any

from rlft.run.report.metrics import read_record

STEPS_SHOWN = 20
GROUP_LIMIT = 32
TEXT_LIMIT = 4000
HEADLINE_LIMIT = 110
MARKUP = 300  # about what the page spends on one completion, besides its text

Record = dict[str, Any]


@dataclass(frozen=True)
class Group:
    prompt: str
    completions: list[Record]
    hidden: int  # completions past GROUP_LIMIT

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(each["completion"]) + MARKUP for each in self.completions)

    @property
    def mean_rewards(self) -> dict[str, float]:
        scores = [(k, v) for each in self.completions for k, v in each["rewards"].items() if isinstance(v, int | float)]
        return {name: fmean(value for key, value in scores if key == name) for name in dict(scores)}

    @property
    def has_signal(self) -> bool:
        return any(each["advantage"] for each in self.completions)


@dataclass(frozen=True)
class Step:
    number: int
    groups: list[Group]
    whole: bool  # no group was left out

    @cached_property
    def _shared_start(self) -> int:
        """Where the line begins in which the prompts first differ; before it is the template and the system prompt."""
        shared = os.path.commonprefix([group.prompt for group in self.groups])  # noqa: RUF071 (text, not paths)
        return shared.rfind("\n") + 1

    def headline(self, group: Group) -> str:
        own = group.prompt[self._shared_start :]
        return own[:HEADLINE_LIMIT] if len(self.groups) > 1 and own else group.prompt[-HEADLINE_LIMIT:]


def read_steps(path: Path, wanted: Sequence[int], budget: int) -> tuple[list[Step], bool]:
    """The wanted steps, or else an even spread, in about `budget` characters; and whether those are all the steps."""
    if not path.is_file():
        return [], True
    with path.open("rb") as file:
        present = list(islice(_step_numbers(file), STEPS_SHOWN + 1))
        numbers = sorted(set(wanted or (present if len(present) <= STEPS_SHOWN else _spread(file, present[0]))))
        steps = [_read_step(file, number, budget // len(numbers)) for number in numbers]
    return [step for step in steps if step.groups], set(present) <= set(numbers)


def _records(file: IO[bytes], offset: int) -> Iterator[Record]:
    """The sound lines that begin at or after a byte offset."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    return filter(None, map(read_record, file))


def _step_at(file: IO[bytes], offset: int) -> Any:
    return next((record["step"] for record in _records(file, offset)), math.inf)


def _offset_of(file: IO[bytes], step: float) -> int:
    return bisect_left(range(file.seek(0, os.SEEK_END)), step, key=lambda offset: _step_at(file, offset))


def _step_numbers(file: IO[bytes]) -> Iterator[int]:
    step = -1
    while (step := _step_at(file, _offset_of(file, step + 1))) < math.inf:
        yield step


def _spread(file: IO[bytes], first: int) -> set[int]:
    last = _step_at(file, _offset_of(file, math.inf) - 1)
    targets = (first + (last - first) * i // (STEPS_SHOWN - 1) for i in range(STEPS_SHOWN))
    return {_step_at(file, _offset_of(file, target)) for target in targets} - {math.inf}


def _read_step(file: IO[bytes], number: int, budget: int) -> Step:
    records = takewhile(lambda record: record["step"] == number, _records(file, _offset_of(file, number)))
    groups: list[Group] = []
    for (_, prompt), members in groupby(records, key=lambda record: (record.get("group"), record.get("prompt", ""))):
        group = Group(_shorten(prompt), [*map(_shown, islice(members, GROUP_LIMIT))], len([*members]))  # noqa: B031
        budget -= group.size
        if groups and budget < 0:
            return Step(number, groups, whole=False)
        groups.append(group)
    return Step(number, groups, whole=True)


def _shown(record: Record) -> Record:
    """The fields that the page reads, whatever the line holds."""
    rewards = record["rewards"] if isinstance(record.get("rewards"), dict) else {}
    plain = {name: record.get(name) for name in ("advantage", "finish_reason")}
    return plain | {"completion": _shorten(record.get("completion", "")), "rewards": rewards}


def _shorten(value: Any) -> str:
    """Keeps both ends, because the answer comes last."""
    text, half = str(value), TEXT_LIMIT // 2
    if len(text) <= TEXT_LIMIT:
        return text
    return f"{text[:half]}\n\n[… {len(text) - TEXT_LIMIT:,} characters left out of this report …]\n\n{text[-half:]}"

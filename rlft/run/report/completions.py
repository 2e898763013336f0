"""Pick groups from a run's `completions.jsonl`. It is sorted by step, so a file of any size takes a few seeks."""

import math
import mmap
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

from rlft.run.report.metrics import read_record

STEPS_SHOWN = 20
GROUP_LIMIT = 32
TEXT_LIMIT = 4000
HEADLINE_LIMIT = 110
MARKUP = 300  # about what the page spends on one completion, besides its text

Record = dict[str, Any]


@dataclass(frozen=True)
class ShownCompletion:
    text: str
    rewards: dict[str, Any]
    advantage: Any
    finish_reason: str


@dataclass(frozen=True)
class Group:
    prompt: str
    completions: list[ShownCompletion]
    hidden: int  # completions past GROUP_LIMIT

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(each.text) + MARKUP for each in self.completions)

    @property
    def mean_rewards(self) -> dict[str, float]:
        scores: dict[str, list[float]] = {}
        for completion in self.completions:
            for name, value in completion.rewards.items():
                if isinstance(value, int | float):
                    scores.setdefault(name, []).append(value)
        return {name: sum(values) / len(values) for name, values in scores.items()}

    @property
    def has_signal(self) -> bool:
        return any(each.advantage for each in self.completions)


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
    if not path.is_file() or not path.stat().st_size:
        return [], True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        present = list(islice(_step_numbers(content), STEPS_SHOWN + 1))
        if wanted:
            numbers = sorted(set(wanted))
        elif len(present) > STEPS_SHOWN:
            numbers = _spread(content, present[0])
        else:
            numbers = present
        steps = [_read_step(content, number, budget // len(numbers)) for number in numbers]
    return [step for step in steps if step.groups], set(present) <= set(numbers) and len(present) <= STEPS_SHOWN


def _records(content: mmap.mmap, offset: int) -> Iterator[Record]:
    """The sound lines that begin at or after a byte offset."""
    if offset:
        offset = content.find(b"\n", offset - 1) + 1 or len(content)
    while offset < len(content):
        end = content.find(b"\n", offset) + 1 or len(content)
        if record := read_record(content[offset:end]):
            yield record
        offset = end


def _step_at(content: mmap.mmap, offset: int) -> float:
    return next((record["step"] for record in _records(content, offset)), math.inf)


def _offset_of(content: mmap.mmap, step: float) -> int:
    return bisect_left(range(len(content)), step, key=lambda offset: _step_at(content, offset))


def _step_numbers(content: mmap.mmap) -> Iterator[int]:
    step = _step_at(content, 0)
    while step < math.inf:
        yield int(step)
        step = _step_at(content, _offset_of(content, step + 1))


def _spread(content: mmap.mmap, first: int) -> list[int]:
    last = _step_at(content, _offset_of(content, math.inf) - 1)
    targets = (first + (last - first) * i // (STEPS_SHOWN - 1) for i in range(STEPS_SHOWN))
    found = {_step_at(content, _offset_of(content, target)) for target in targets}
    return sorted(int(step) for step in found - {math.inf})


def _read_step(content: mmap.mmap, number: int, budget: int) -> Step:
    records = takewhile(lambda record: record["step"] == number, _records(content, _offset_of(content, number)))
    groups: list[Group] = []
    for _, members in groupby(records, key=lambda record: (record.get("group"), record.get("prompt"))):
        group = _read_group(members)
        budget -= group.size
        if groups and budget < 0:
            return Step(number, groups, whole=False)
        groups.append(group)
    return Step(number, groups, whole=True)


def _read_group(members: Iterator[Record]) -> Group:
    records = list(islice(members, GROUP_LIMIT))
    completions = [
        ShownCompletion(
            text=_shorten(record.get("completion", "")),
            rewards=record["rewards"] if isinstance(record.get("rewards"), dict) else {},
            advantage=record.get("advantage"),
            finish_reason=str(record.get("finish_reason")),
        )
        for record in records
    ]
    return Group(_shorten(records[0].get("prompt", "")), completions, hidden=sum(1 for _ in members))


def _shorten(value: Any) -> str:
    """Keeps both ends, because the answer comes last."""
    text, half = str(value), TEXT_LIMIT // 2
    if len(text) <= TEXT_LIMIT:
        return text
    return f"{text[:half]}\n\n[… {len(text) - TEXT_LIMIT:,} characters left out of this report …]\n\n{text[-half:]}"

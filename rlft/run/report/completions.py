"""Pick groups from a run's `completions.jsonl`. It is sorted by step, so a file of any size takes a few seeks."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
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


class Group:
    def __init__(self, prompt: Any, records: Iterator[Record]) -> None:
        self.prompt, shown = _shorten(prompt), list(map(_shown, islice(records, GROUP_LIMIT)))
        self.completions, self.hidden = shown, len(list(records))
        self.size = len(self.prompt) + sum(len(each["completion"]) + MARKUP for each in shown)
        self.has_signal = any(each["advantage"] for each in shown)
        scores = [(k, v) for each in shown for k, v in each["rewards"].items() if isinstance(v, int | float)]
        self.mean_rewards = {name: fmean(value for key, value in scores if key == name) for name in dict(scores)}


class Step:
    def __init__(self, number: int, records: Iterable[Record], budget: int) -> None:
        """Takes groups until they fill `budget` characters. It is `whole` if none was left out."""
        self.number, self.groups, self.whole = number, list[Group](), True
        for (_, prompt), members in groupby(records, key=lambda each: (each.get("group"), each.get("prompt", ""))):
            group = Group(prompt, members)
            budget -= group.size
            if self.groups and budget < 0:
                self.whole = False
                break
            self.groups.append(group)
        # The line in which the prompts first differ. Before it are the template and the system prompt.
        shared = os.path.commonprefix([group.prompt for group in self.groups])  # noqa: RUF071 (text, not paths)
        self._shared_start = shared.rfind("\n") + 1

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
        steps = [Step(number, _records_of(file, number), budget // len(numbers)) for number in numbers]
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


def _records_of(file: IO[bytes], step: int) -> Iterator[Record]:
    return takewhile(lambda record: record["step"] == step, _records(file, _offset_of(file, step)))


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

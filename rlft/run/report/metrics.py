"""Read a run's `logging.jsonl`, in bounded time and memory."""

import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlft.run.stopwatch import PHASES

PARSED_BYTES = 12 << 20  # a larger log is sampled
END_BYTES = 4 << 10  # but its lines this near to an end are all read
LARGEST = 1e100  # keeps the arithmetic of an axis finite

Points = list[tuple[float, float]]


@dataclass
class Metrics:
    series: dict[str, Points] = field(default_factory=lambda: defaultdict(list))  # name -> (step, value)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # phase -> total
    reward_by_seconds: Points = field(default_factory=list)
    steps: int = 0
    timed_steps: int = 0
    total_seconds: float = 0.0  # less than the phases' sum where they overlap
    notes: list[str] = field(default_factory=list)

    @property
    def step_seconds(self) -> float:
        return self.total_seconds / max(self.timed_steps, 1)

    def add(self, record: dict[str, Any]) -> list[str]:
        """Take one log line, and return the names of its values that are not finite."""
        step = record.pop("step")
        numbers = {name: each for name, each in record.items() if type(each) in (int, float) and abs(each) < LARGEST}
        # The trainer writes NaN and infinity as null.
        broken = [name for name in record.keys() - numbers if isinstance(record[name], int | float | None)]
        for name, value in numbers.items():
            self.series[name].append((step, value))
        self.steps = max(self.steps, step)
        times = {phase: numbers[f"time/{phase}"] for phase in PHASES if f"time/{phase}" in numbers}
        if times and step > self.timed_steps:
            # A line holds seconds per step, and stands for every step since the line before it.
            for phase, seconds in times.items():
                self.seconds[phase] += seconds * (step - self.timed_steps)
            self.total_seconds += numbers.get("step_time", sum(times.values())) * (step - self.timed_steps)
            self.timed_steps = step
            if "reward" in numbers:
                self.reward_by_seconds.append((self.total_seconds, numbers["reward"]))
        return broken


def read_record(line: bytes) -> dict[str, Any] | None:
    """A line of either log, or None if it is damaged: a killed run may leave half of one."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return record if type(step) is int and 0 <= step < 2**53 else None


def read_metrics(path: Path) -> Metrics:
    metrics, broken, damaged = Metrics(), Counter[str](), 0
    size = path.stat().st_size
    stride, position = max(1, math.ceil(size / PARSED_BYTES)), 0
    dice = random.Random(0)  # a fixed stride could fall in step with the rollouts, and see only one kind of line
    with path.open("rb") as file:
        for line in file:
            inside = END_BYTES < position < size - END_BYTES - len(line)
            position += len(line)
            if inside and dice.randrange(stride) and b'"eval_' not in line:
                continue
            if record := read_record(line):
                broken.update(metrics.add(record))
            elif line.strip():
                damaged += 1
    if stride > 1:
        metrics.notes.append(f"The log is large: about 1 in {stride} training lines was read, and every evaluation.")
    if damaged:
        metrics.notes.append(f"{damaged} damaged line(s) of {path.name} were skipped.")
    if broken:
        counts = ", ".join(f"{name} ({count})" for name, count in broken.most_common(5))
        metrics.notes.append(f"{broken.total()} value(s) are not finite, and are not drawn: {counts}.")
    return metrics

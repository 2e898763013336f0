"""Tell the user how a run goes: its log files, dashboards and the terminal."""

import json
import logging
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, Self

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rlft.model.overrides import overridden
from rlft.run.dashboards import Dashboard, hosted, tensorboard
from rlft.run.schedule import Schedule

logger = logging.getLogger(__name__)
HEADLINE = ("reward", "loss", "kl", "teacher_kl", "grad_norm", "completions/mean_length")


class Reporter:
    """Averages what steps note, and logs it when due. Only the main rank writes."""

    def __init__(self, folder: Path, schedule: Schedule, is_main: bool) -> None:
        self.folder, self.schedule, self.is_main = folder, schedule, is_main
        self._noted: dict[str, list[float]] = defaultdict(list)
        self._step_times: deque[float] = deque(maxlen=2)  # overlapping rollouts make slow and quick steps alternate
        self._dashboards: list[Dashboard] = []
        self._closing = ExitStack()
        self._started = perf_counter()
        self._first_step = 0
        self._has_warned = False

    def state(self) -> dict[str, Any]:
        noted = {name: list(values) for name, values in self._noted.items()}
        return {"elapsed_time": perf_counter() - self._started, "noted": noted}

    def load_state(self, state: dict[str, Any], step: int) -> None:
        """Call before entering."""
        self._started, self._first_step = perf_counter() - state["elapsed_time"], step
        self._noted = defaultdict(list, state["noted"])

    def __enter__(self) -> Self:
        args = self.schedule.args
        if self.is_main:
            hook = partial(self._on_thread_error, threading.excepthook)
            self._closing.enter_context(overridden([(threading, "excepthook", hook)]))
            for name in args.output.report_to:
                with self._dispensable():
                    if name == "tensorboard":
                        self._dashboards.append(tensorboard(self.folder, self._closing, self._first_step))
                    elif name != "none":
                        self._dashboards.append(hosted(name, args, self.folder, self._closing))
        # disable=None hides the bar in a log file, which gets a line per logging step instead.
        hidden, total = None if self.is_main else True, self.schedule.total_steps
        bar = tqdm(total=total, initial=self._first_step, unit="step", dynamic_ncols=True, disable=hidden)
        self._bar = self._closing.enter_context(bar)
        if not bar.disable:
            self._closing.enter_context(logging_redirect_tqdm([logging.getLogger("rlft")]))
        return self

    def __exit__(self, *_: object) -> None:
        with self._dispensable():
            self._closing.close()

    def note(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if not math.isnan(value):
                self._noted[name].append(value)

    def finish_step(self, step: int) -> None:
        if rewards := self._noted.get("reward"):
            self._bar.set_postfix_str(f"reward {rewards[-1]:.3f}", refresh=False)
        self._bar.update(step - self._bar.n)
        if not self.schedule.logs(step):
            return
        metrics = {name: fmean(values) for name, values in self._noted.items()}
        self._noted = defaultdict(list)
        self._step_times.append(metrics["step_time"])
        left = (self.schedule.total_steps - step) * fmean(self._step_times)
        clock = {"epoch": step / self.schedule.steps_per_epoch, "elapsed_time": perf_counter() - self._started}
        self.log(step, metrics | clock | {"remaining_time": left})
        headline = "  ".join(f"{name.rpartition('/')[2]} {metrics[name]:.4g}" for name in HEADLINE if name in metrics)
        logger.info("step %d/%d  %s  (%s left)", step, self.schedule.total_steps, headline, tqdm.format_interval(left))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._append("logging.jsonl", [{"step": step, **metrics}])
        for dashboard in self._dashboards:
            with self._dispensable():
                dashboard(metrics, step)

    def completions(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        self._append("completions.jsonl", ({"step": step, **record} for record in records))

    def _append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        if not self.is_main:
            return
        path, lines = self.folder / name, "".join(json.dumps(_finite(each), default=str) + "\n" for each in records)
        size = path.stat().st_size if path.exists() else 0
        with self._dispensable():
            try:
                with path.open("a", encoding="utf-8") as file:
                    file.write(lines)
            except OSError:
                os.truncate(path, size)  # half a line would spoil the next one
                raise

    def _on_thread_error(self, default: Callable[[Any], object], failure: Any) -> None:
        """TensorBoard writes on a thread of its own, whose death would print a traceback."""
        if isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard"):
            with self._dispensable():
                raise failure.exc_value
        else:
            default(failure)

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        """A log is not worth the steps since the last checkpoint, and the disk may have room again by the next."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                logger.warning("Cannot write the logs in %s: %s. Training goes on without them.", self.folder, error)
            self._has_warned = True


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

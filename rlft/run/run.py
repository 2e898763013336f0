"""A run between its steps: when it evaluates, saves, logs and stops. All ranks call each method together."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from time import perf_counter

import torch

from rlft.data.episode import Episode
from rlft.model.memory import GIB
from rlft.run import stopping
from rlft.run.checkpoint import Checkpoints
from rlft.run.health import Health
from rlft.run.outcome import Evaluation, forget_replies
from rlft.run.progress import Progress
from rlft.run.reporter import Reporter
from rlft.run.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


class Run:
    def __init__(self, checkpoints: Checkpoints) -> None:
        """Goes on from the course's source, and clears away what an earlier attempt left after that."""
        schedule, source = checkpoints.course.schedule, checkpoints.course.source
        self.schedule, self.checkpoints, self.mesh = schedule, checkpoints, checkpoints.mesh
        self.reporter = Reporter(checkpoints.folder, schedule, self.mesh.is_main)
        self.health, self.stopwatch = Health(), Stopwatch()
        # As of the last finished step. It is what a save holds, even in the middle of the next one.
        self.progress = Progress(0, 0, [], [], checkpoints.state.counters(), self.reporter.state())
        if source:
            self.progress = checkpoints.restore(source)
            self.reporter.load_state(self.progress.reporter, self.step)
        checkpoints.start_from(self.progress)

    @property
    def step(self) -> int:
        """Optimizer steps done."""
        return self.progress.step

    def saved_on_stop(self) -> AbstractContextManager[None]:
        return stopping.saved_on_stop(self.checkpoints, lambda: self.progress)

    def goes_on(self, evaluate: Callable[[], Evaluation] | None) -> bool:
        """Evaluate and save if that is due, and say whether a step is left."""
        if evaluate and self.schedule.evaluates(self.step) and not self.progress.is_evaluated:
            self._evaluate(evaluate)
        if self.schedule.saves(self.step):
            self.checkpoints.save(self.progress, resumable=not self.schedule.args.checkpoint.save_only_model)
        if self.step < self.schedule.total_steps:
            self.mesh.heed_signals()
        return self.step < self.schedule.total_steps

    def start_step(self) -> float:
        """Returns its learning rate."""
        self._started = perf_counter()
        return self.schedule.learning_rate(self.step)

    def note(self, metrics: dict[str, float]) -> None:
        self.health.observe(metrics)
        self.reporter.note(metrics)

    def finish_step(self, metrics: dict[str, float], position: int = 0, buffer: Sequence[Episode] = ()) -> None:
        own = {"learning_rate": self.schedule.learning_rate(self.step), "step_time": perf_counter() - self._started}
        if self.mesh.device.type == "cuda":
            own["memory(GiB)"] = torch.cuda.max_memory_allocated() / GIB
        self.note(metrics | self.stopwatch.take() | own)
        self.reporter.finish_step(self.step + 1)
        states = self.checkpoints.state.counters(), self.reporter.state()
        self.progress = Progress(self.step + 1, position, list(buffer), self.progress.evaluations, *states)

    def _evaluate(self, evaluate: Callable[[], Evaluation]) -> None:
        started, evaluation = perf_counter(), evaluate()
        self.stopwatch.take()  # its phases are no part of a step
        metrics = evaluation.metrics | {"runtime": perf_counter() - started}
        evaluation = replace(evaluation, metrics={f"eval_{name}": value for name, value in metrics.items()})
        self.progress.evaluations.append(evaluation)
        forget_replies(self.progress.evaluations, self.checkpoints.course.split.since)
        self.reporter.log(self.step, evaluation.metrics)
        headlines = "  ".join(f"held-out {name} {value:.4g}" for name, value in evaluation.headlines.items())
        logger.info("step %d/%d  %s", self.step, self.schedule.total_steps, headlines)

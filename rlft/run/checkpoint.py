"""Save a run in a form that depends on neither its layout nor its number of ranks, and restore it."""

import logging
from collections import deque
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from rlft.checkpoints.saved import ARGS, FORMAT_VERSION, HELD_OUT, STATE, Saved, write_manifest
from rlft.data.sample import Sample
from rlft.data.split import Split
from rlft.errors import RunError, UserError
from rlft.files import draft_of, flush, published, write_json
from rlft.model.tensor_files import Named, TensorReader, write_tensors
from rlft.run import folder as run_folder
from rlft.run import outcome
from rlft.run.progress import Progress
from rlft.run.schedule import Schedule
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)


class Saveable(Protocol):
    """A back end's model and optimizer. Its tensors are gathered whole, so all ranks must run through them."""

    def sources(self) -> list[tuple[str, str]]: ...  # the name and fingerprint of each model and adapter it loaded
    def counters(self) -> dict[str, Any]: ...
    def model_tensors(self) -> Named: ...
    def state_tensors(self) -> Named: ...
    def write_model(self, folder: Path, tensors: Named) -> None: ...
    def load(self, counters: dict[str, Any], reader: TensorReader) -> None: ...


@dataclass(frozen=True)
class Course:
    """What a run is to train on, and for how long."""

    digest: str  # of the training rows, in their order
    split: Split
    schedule: Schedule
    source: Saved | None  # the checkpoint to resume from


@dataclass
class Checkpoints:
    """All ranks call each method together. The first one writes, and each reads its own slices."""

    folder: Path
    course: Course
    state: Saveable
    mesh: Mesh
    has_failed: bool = False  # the last save

    @property
    def args(self) -> Any:
        return self.course.schedule.args

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def save(self, progress: Progress, resumable: bool) -> None:
        """Write what this step's checkpoint still lacks. The weights must be those of `progress`."""
        mesh, path = self.mesh, self.path(progress.step)
        has_model, has_state = mesh.on_main(lambda: (path.exists(), (path / STATE).exists()))
        model = None if has_model else self.state.model_tensors()
        state = None if has_state or not resumable else self.state.state_tensors()
        samples = progress.gathered(mesh) if state else []

        def write() -> None:
            try:
                if mesh.is_main:
                    self._write(progress, samples, model, state)
                    self._tidy(progress)
            except Exception as error:  # each library reports a full disk in its own way
                raise RunError(f"Cannot save {path}: {error}. The earlier checkpoints are unharmed.") from error
            finally:
                deque(chain(model or (), state or ()), maxlen=0)  # gathering is collective, so every rank reads on

        self.has_failed = True
        mesh.together(write, stoppable=False)
        self.has_failed = False

    def restore(self, source: Saved) -> Progress:
        mesh = self.mesh

        def read() -> Progress:
            try:
                progress = Progress.read(source.path / STATE)
                self.state.load(progress.optimizer, TensorReader(source.path / STATE, "tensors"))
            except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
                raise UserError(
                    f"Cannot resume from {source.path}, which is damaged or of another model: {error}"
                ) from error
            return progress

        with mesh.patient():
            mesh.together(lambda: source.check(self.state.sources(), mesh.share))
            return mesh.together(read).shared_out(mesh)

    def start_from(self, progress: Progress) -> None:
        """Clear away what an earlier attempt left after this point."""

        def rewind() -> None:
            try:
                run_folder.rewind(self.folder, progress.step, progress.is_evaluated)
                self._tidy(progress)
                write_json(self.folder / HELD_OUT, self.course.split.as_json())
                if progress.step < self.course.schedule.total_steps or not (self.folder / ARGS).exists():
                    write_json(self.folder / ARGS, run_folder.describe(self.args))
            except OSError as error:
                raise RunError(f"Cannot write to {self.folder}: {error}") from error

        self.mesh.on_main(rewind)

    def _write(self, progress: Progress, samples: list[Sample], model: Named | None, state: Named | None) -> None:
        path = self.path(progress.step)
        for log in run_folder.logs_in(self.folder):
            flush(log)
        if model is not None:
            with published(path) as draft:
                draft.mkdir()
                self.state.write_model(draft, model)
                write_json(draft / ARGS, run_folder.describe(self.args))
                write_json(draft / HELD_OUT, self.course.split.as_json())
                if state is not None:
                    (draft / STATE).mkdir()
                    _write_state(draft / STATE, progress, samples, state)
                facts = {"step": progress.step, "batch": self.args.step_shape, "prompts": self.course.digest}
                facts |= {name: getattr(self.course.schedule, name) for name in ("total_steps", "steps_per_epoch")}
                sources = [fingerprint for _, fingerprint in self.state.sources()]
                write_manifest(draft, format_version=FORMAT_VERSION, **facts, sources=sources)
        elif state is not None:  # a run with --save_only_model stops at a step that it has just saved
            with published(path / STATE, draft_of(path)) as draft:
                draft.mkdir()
                _write_state(draft, progress, samples, state)

    def _tidy(self, progress: Progress) -> None:
        compared = outcome.comparable(progress.evaluations, self.course.split.since)
        earlier = [each for each in progress.evaluations if each not in compared]
        best, earlier_best = (outcome.best_of(self.folder, each) for each in (compared, earlier))
        limit = self.args.checkpoint.save_total_limit
        run_folder.tidy(self.folder, best.step if best else None, limit, earlier_best.step if earlier_best else None)
        is_news = best and best.step == progress.step < self.course.schedule.total_steps  # or the summary says it
        if best and is_news and (setback := outcome.setback(compared[0], best)):
            logger.warning("%s", setback)


def _write_state(folder: Path, progress: Progress, samples: list[Sample], tensors: Named) -> None:
    write_tensors(folder, "tensors", tensors)
    progress.write(folder, samples)
    write_manifest(folder)

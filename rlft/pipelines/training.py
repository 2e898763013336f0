"""What every training command does before and after its steps."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from rlft.console import as_text
from rlft.run.checkpoint import Course
from rlft.run.folder import claimed_folder
from rlft.run.outcome import summary
from rlft.run.run import Run
from rlft.run.sameness import check_ranks
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    folder: Path
    checkpoint: Path  # the last one
    evaluations: Any  # a list of `Evaluation`, or after training on written replies, their metrics by step


@contextmanager
def joined(course: Course, device: torch.device) -> Iterator[tuple[Mesh, Path]]:
    """Meet the other ranks, and claim the run's folder."""
    args, source = course.schedule.args, course.source
    with Mesh.join(device, args.layout, args.distributed.ddp_timeout) as mesh, ExitStack() as stack:
        check_ranks(mesh, course.digest, source)
        folder = Path(mesh.on_main(lambda: str(stack.enter_context(claimed_folder(args, source)))))
        preset = f", for --deepspeed {args.distributed.deepspeed}" if args.distributed.deepspeed else ""
        resumed = f"\nResumes: step {source.step:,}, from {source.path}" if source else ""
        layout = f"{mesh.layout.describe(mesh.size)}{preset}, on {mesh.size} x {device.type}"
        logger.info("Layout:  %s\nFolder:  %s%s", layout, folder, resumed)
        disable_progress_bar()  # saving would draw over ours
        yield mesh, folder


def describe_data(unit: str, rows: Any, held_out: Any, limit: int) -> str:
    overlong = sum(part.dropped for part in (rows, held_out) if part is not None)
    dropped = f", {overlong:,} dropped for being over {limit:,} tokens" if overlong else ""
    return f"Data:    {len(rows):,} {unit}, {len(held_out or ()):,} held out{dropped}"


def conclude(run: Run, by_step: bool = False) -> Result:
    course, evaluations, checkpoint = run.checkpoints.course, run.progress.evaluations, run.checkpoints.path(run.step)
    if run.mesh.is_main:
        was_finished = course.source is not None and course.source.step == run.step
        print(as_text(summary(checkpoint, evaluations, course.split.since, was_finished)))
    return Result(checkpoint.parent, checkpoint, {e.step: e.metrics for e in evaluations} if by_step else evaluations)

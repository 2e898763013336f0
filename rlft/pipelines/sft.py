"""`rlft sft`: written replies and a cross-entropy loss, on the loop of GRPO."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlft.arguments.offline import SFTArguments
from rlft.backends.transformers.backend import TransformersBackend
from rlft.pipelines.offline import OfflineJob, prepare_offline
from rlft.pipelines.training import Result, conclude, joined
from rlft.run.checkpoint import Checkpoints
from rlft.run.run import Run
from rlft.run.schedule import OfflineSchedule
from rlft.trainer.loop import Trainer
from rlft.trainer.supervised import Supervised, WrittenReplies


def run(args: SFTArguments) -> Result | None:
    """Returns None for a dry run."""
    if not (job := prepare_offline(args)):
        return None
    with open_trainer(job) as trainer:
        trainer.train()
    return conclude(trainer.run, by_step=True)


@contextmanager
def open_trainer(job: OfflineJob) -> Iterator[Trainer]:
    schedule = job.course.schedule
    assert isinstance(schedule, OfflineSchedule)
    with joined(job.course, job.device) as (mesh, folder):
        backend = TransformersBackend(job.args, job.tokenizer, mesh, job.course.source)
        run = Run(Checkpoints(folder, job.course, backend.state, mesh))
        with run.reporter:
            yield Trainer(run, WrittenReplies(job.rows, job.held_out, schedule, mesh), Supervised(backend), backend)

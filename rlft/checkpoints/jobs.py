"""Parse a job's options together with the checkpoints that they name."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from rlft.arguments.fields import Arguments
from rlft.arguments.parsing import History, parse
from rlft.arguments.training import TrainingArguments
from rlft.checkpoints.recovery import recovered
from rlft.checkpoints.resuming import resume_notices, resume_problems, resume_source, with_batch_of
from rlft.errors import UserError


def _resumed(job: Arguments) -> tuple[Any, Iterable[str], Iterable[str]]:
    try:
        if isinstance(job, TrainingArguments) and (saved := resume_source(job)):
            job = with_batch_of(saved, job).resolved()
            return job, resume_problems(saved, job), resume_notices(saved, job)
    except UserError as error:
        return job.resolved(), [str(error)], []
    return job.resolved(), [], []


parse_job = partial(parse, history=History(recovered, _resumed))

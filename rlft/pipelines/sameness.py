"""Whether a resumed run has the data of its checkpoint, and all ranks have the same."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Any

from rlft.arguments.fields import options_of
from rlft.arguments.resuming import changes, describe_change
from rlft.arguments.saved import Saved
from rlft.errors import UserError
from rlft.trainer.schedule import Schedule
from rlft.trainer.world import World

logger = logging.getLogger(__name__)


def even_sample(count: int) -> range:
    """The rows that a digest reads, because tokenising a million would take minutes."""
    return range(0, count, -(-count // 64))


def digest_of(facts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(facts)).encode()).hexdigest()


def check_source(source: Saved, schedule: Schedule, digest: str) -> None:
    args = schedule.args
    if source.step > schedule.total_steps:
        raise UserError(
            f"{source.path} is past the end of this run of {schedule.total_steps} steps. "
            "Raise --max_steps or --num_train_epochs."
        )
    if digest == source.prompts:
        return
    flags = [
        describe_change(name, *both)
        for name, both in changes(source, args).items()
        if name in options_of(type(args.data))
    ]
    if flags:
        raise UserError(f"The prompts are not those of {source.path}, and cannot change: {'; '.join(flags)}.")
    # Taking a bad row out must not cost the run.
    logger.warning("The data has changed since the checkpoint, so this epoch may repeat or miss some prompts.")


def check_ranks(world: World, digest: str, source: Saved | None) -> None:
    facts = {"--dataset": digest, "--resume_from_checkpoint": source and source.step}
    if differing := [flag for flag, fact in facts.items() if len(set(world.gather([fact]))) > 1]:
        raise UserError(
            f"The ranks find different things under {' and '.join(differing)}. "
            "Every machine needs the same data and, to resume, the same run folder."
        )

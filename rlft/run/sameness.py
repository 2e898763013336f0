"""Whether a resumed run has the data of its checkpoint, and all ranks have the same."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Any

from rlft.arguments.data import DataArguments
from rlft.arguments.fields import options_of
from rlft.checkpoints.resuming import BATCH, PATHS, changes, describe_change
from rlft.checkpoints.saved import Saved
from rlft.data import PromptSet
from rlft.data.examples import Examples
from rlft.errors import UserError
from rlft.run.schedule import Schedule, prompt_order
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)

# These say where things are and when the run ends, so a finished run is no different for them.
_NOT_LEARNED = (*BATCH, *PATHS, "dataset", "val_dataset", "max_steps", "num_train_epochs", "dry_run")


def prompts_digest(prompts: PromptSet, data: DataArguments, batch_size: int) -> str:
    """Of their number, the first batch and an even sample."""
    order = prompt_order(len(prompts), data.dataset_shuffle, data.data_seed, 0)
    indices = [*order[:batch_size], *_even_sample(len(prompts))]
    return _digest_of([len(prompts), *(list(prompts[index].token_ids) for index in indices)])


def examples_digest(rows: Examples, data: DataArguments) -> str:
    order = data.data_seed, data.dataset_shuffle
    return _digest_of([len(rows), order, *(rows[index] for index in _even_sample(len(rows)))])


def _even_sample(count: int) -> range:
    """The rows that a digest reads, because tokenising a million would take minutes."""
    return range(0, count, -(-count // 64))


def _digest_of(facts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(facts)).encode()).hexdigest()


def check_source(source: Saved, schedule: Schedule, digest: str) -> None:
    args = schedule.args
    if source.step > schedule.total_steps:
        raise UserError(
            f"{source.path} is past the end of this run of {schedule.total_steps} steps. "
            "Raise --max_steps or --num_train_epochs."
        )
    changed = {name: describe_change(name, *both) for name, both in changes(source, args).items()}
    if source.step == schedule.total_steps and (
        idle := [changed[name] for name in changed if name not in _NOT_LEARNED]
    ):
        raise UserError(
            f"The run of {source.path} has finished, so nothing would be trained with the new options: "
            f"{'; '.join(idle)}. Raise --max_steps or --num_train_epochs to go on, or choose another --output_dir."
        )
    if digest == source.prompts:
        return
    # Other held-out rows take their prompts out of training, as an edit would.
    fixed = options_of(type(args.data)).keys() - {"val_dataset", "split_dataset_ratio"}
    flags = [changed[name] for name in changed if name in fixed]
    if flags:
        raise UserError(f"The prompts are not those of {source.path}, and cannot change: {'; '.join(flags)}.")
    # Taking a bad row out must not cost the run.
    logger.warning("The data has changed since the checkpoint, so this epoch may repeat or miss some prompts.")


def check_ranks(mesh: Mesh, digest: str, source: Saved | None) -> None:
    facts = {"--dataset": digest, "--resume_from_checkpoint": source and source.step}
    if differing := [flag for flag, fact in facts.items() if len(set(mesh.gather([fact]))) > 1]:
        raise UserError(
            f"The ranks find different things under {' and '.join(differing)}. "
            "Every machine needs the same data and, to resume, the same run folder."
        )

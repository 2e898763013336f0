"""The folder that holds one run: who may write to it, and how checkpoints enter and leave it."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from rlft.arguments.fields import Arguments
from rlft.arguments.offline import OfflineArguments
from rlft.arguments.parsing import to_dict
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.saved import ARGS, HELD_OUT, Saved, checkpoints_in, runs_in
from rlft.errors import UserError
from rlft.files import draft_of, flush, published, read_json

logger = logging.getLogger(__name__)

PACKAGES = ("rlft", "torch", "transformers", "trl", "peft", "datasets", "triton", "liger_kernel", "vllm", "lmdeploy")


def logs_in(folder: Path) -> list[Path]:
    return [folder / name for name in ("logging.jsonl", "completions.jsonl") if (folder / name).exists()]


@contextmanager
def claimed_folder(args: RLHFArguments | OfflineArguments, source: Saved | None) -> Iterator[Path]:
    """The run's folder, locked until the block or the process ends. A run resumed from output_dir stays in its own."""
    folder = Path(str(args.output.output_dir))
    in_place = source and {path.resolve(): path for path in (*runs_in(folder), folder)}.get(source.path.parent)
    try:
        if in_place:
            folder = in_place
        elif args.output.add_version:
            folder = _new_version(folder)
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is using {folder}. Stop it, or choose another --output_dir.") from None
        except OSError as error:
            logger.warning("Cannot lock %s (%s), so nothing keeps a second run out of it.", folder, error.strerror)
        if args.checkpoint.resume_from_checkpoint == "auto" and Saved.newest_in(folder) not in (None, source):
            raise UserError(f"Another run saved a checkpoint in {folder} while this one was starting. Start it again.")
        used = checkpoints_in(folder) or logs_in(folder)
        if used and not in_place and args.checkpoint.resume_from_checkpoint != "auto":
            raise UserError(
                f"{folder} already holds a run. Choose another --output_dir, or use --add_version true. "
                "To go on with it, give --resume_from_checkpoint auto."
            )
        if (folder / ARGS).exists() and not in_place and "versions" not in read_json(folder / ARGS):
            raise UserError(f"A run would overwrite {folder / ARGS}. Rename it, or choose another --output_dir.")
        yield folder


def _new_version(parent: Path) -> Path:
    while True:
        folder = parent / f"v{max(runs_in(parent).values(), default=-1) + 1}-{datetime.now():%Y%m%d-%H%M%S}"
        with suppress(FileExistsError):  # another run took the name in the same second
            folder.mkdir(parents=True)
            return folder


def rewind(folder: Path, step: int, evaluated: bool) -> None:
    """Make the folder as it was at `step`. Whatever came later is set aside, and nothing is lost."""
    for draft in folder.glob(".checkpoint-*.partial"):
        _delete(draft)
    logs = {log: _size_at(log, step, evaluated) for log in logs_in(folder)}
    later = [path for saved_at, path in checkpoints_in(folder).items() if saved_at > step]
    if not later and all(size == log.stat().st_size for log, size in logs.items()):
        return
    aside = _set_aside(folder)
    for record in (folder / name for name in (ARGS, HELD_OUT) if (folder / name).exists()):
        shutil.copyfile(record, aside / record.name)
    for log, size in logs.items():
        with log.open("rb") as whole, (aside / log.name).open("wb") as copy:
            whole.seek(0 if later else size)  # a run that is often pre-empted would fill the disk with whole copies
            shutil.copyfileobj(whole, copy)
        flush(aside / log.name)
    for path in reversed(later):
        path.rename(aside / path.name)
    for log, size in logs.items():
        os.truncate(log, size)
    logger.warning("The %s after step %d are now in %s.", "checkpoints" if later else "logs", step, aside)


def _size_at(log: Path, step: int, evaluated: bool) -> int:
    size = 0
    with log.open("rb") as lines:
        for line in lines:
            match = re.match(rb'{"step": (\d+), "(eval_)?', line)
            repeats = match and (int(match[1]) > step or (int(match[1]) == step and match[2] and not evaluated))
            if repeats or not line.endswith(b"\n"):
                break
            size += len(line)
    return size


def tidy(folder: Path, best: int | None, limit: int | None, kept: int | None = None) -> None:
    """Point `last` and `best`, then delete what is over the limit. Without a best step, the newest is the best."""
    if not (checkpoints := checkpoints_in(folder)):
        return
    last = max(checkpoints)
    for name, step in (("last", last), ("best", best or last)):
        try:
            _point(folder / name, checkpoints[step].name)
        except OSError as error:  # a mounted bucket has no links
            logger.warning("Cannot link %s to %s: %s", folder / name, checkpoints[step].name, error.strerror)
    spare = [path for step, path in checkpoints.items() if step not in (last, best, kept)]
    for path in spare[: max(0, len(checkpoints) - limit)] if limit else ():
        _delete(path.rename(draft_of(path)))  # half a checkpoint never has a checkpoint's name


def _delete(folder: Path) -> None:
    """NFS keeps a folder while a program reads from it, which is no reason to end a run."""
    try:
        shutil.rmtree(folder)
    except OSError as error:
        logger.warning("Cannot delete %s: %s", folder, error)


def _point(link: Path, target: str) -> None:
    with published(link) as draft:
        draft.unlink(missing_ok=True)
        draft.symlink_to(target)
        if link.exists() and not link.is_symlink():  # a copy of the run has followed the link
            link.rename(_set_aside(link.parent) / link.name)


def _set_aside(folder: Path) -> Path:
    aside = folder / f"superseded-{len(list(folder.glob('superseded-*')))}-{datetime.now():%Y%m%d-%H%M%S}"
    aside.mkdir()
    return aside


def describe(args: Arguments) -> dict[str, Any]:
    """What args.json holds. It is also a recipe for the same run."""
    versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
    return to_dict(args) | {"resume_from_checkpoint": None, "versions": versions}

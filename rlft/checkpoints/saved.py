"""Find checkpoints and tell whether they are whole, without torch. docs/checkpoints.md describes the format."""

import hashlib
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rlft.errors import UserError
from rlft.files import read_json

FORMAT_VERSION = 2
MANIFEST, ARGS, HELD_OUT, STATE, PROGRESS = "checkpoint.json", "args.json", "held_out.json", "state", "progress.json"
_ONLY_WEIGHTS = "it holds only weights, as with --save_only_model"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and path.is_dir()))


def runs_in(folder: Path) -> dict[Path, int]:
    """The folders that --add_version made, with their numbers."""
    return {path: int(match[1]) for path in folder.glob("v*") if (match := re.match(r"v(\d+)-", path.name))}


def renamed_checkpoints(folder: Path) -> list[Path]:
    """In a run's folder or the runs in it, those that are not named for their step."""
    found = (manifest.parent for run in (folder, *runs_in(folder)) for manifest in run.glob(f"*/{MANIFEST}"))
    return sorted(path for path in found if not re.fullmatch(r"checkpoint-\d+|\..*", path.name))


@dataclass(frozen=True)
class Saved:
    """A checkpoint that training can go on from."""

    path: Path
    step: int
    batch: dict[str, int]  # the fields of its BatchPlan that shape a step
    prompts: str  # a digest of the data, in its order
    sources: list[str]  # fingerprints of the models and adapters that its run loaded
    options: dict[str, Any]

    @classmethod
    def newest_in(cls, folder: Path) -> "Saved | None":
        """Of a run's folder, or of the runs in it. None if there is no checkpoint at all."""
        runs = [list(checkpoints_in(run).values())[::-1] for run in (folder, *runs_in(folder))]
        if usable := [path for paths in runs if (path := next(filter(_is_latest_state, paths), None))]:
            return cls.at(max(usable, key=lambda path: ((path / MANIFEST).stat().st_mtime, path)))
        return next((cls.at(paths[0]) for paths in runs if paths), None)  # raises, and says why

    @classmethod
    def at(cls, path: Path) -> "Saved":
        if reason := flaw(path):
            raise UserError(
                f"Cannot resume from {path}: {reason}. "
                "To start a new run from a checkpoint's weights, give it as --model, or as --adapters for LoRA."
            )
        facts, options = read_json(path / MANIFEST), read_json(path / ARGS)
        return cls(path.resolve(), facts["step"], facts["batch"], facts["prompts"], facts.get("sources") or [], options)


def _is_latest_state(path: Path) -> bool:
    """A run that has finished is never taken back to an earlier step, even if it saved only its weights."""
    if (reason := flaw(path)) != _ONLY_WEIGHTS:
        return reason is None
    manifest = read_json(path / MANIFEST)
    return manifest["step"] == manifest.get("total_steps")


def flaw(path: Path) -> str | None:
    """Why training cannot go on from this checkpoint. Its tensors' checksums wait until they are restored."""
    try:
        manifest, state, options = map(read_json, (path / MANIFEST, path / STATE / MANIFEST, path / ARGS))
        has_progress = "checksums" in state or read_json(path / STATE / PROGRESS)  # rlft 0.1 wrote no checksums
    except UserError as error:
        return str(error)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:  # never passed over for an older checkpoint
        raise UserError(f"{path} has format {version}, and this rlft reads up to {FORMAT_VERSION}. Upgrade rlft.")
    kinds = {"format_version": int, "step": int, "batch": dict, "prompts": str, "files": dict}
    if not all(isinstance(manifest.get(key), kind) for key, kind in kinds.items()) or not options:
        return f"it lacks the {MANIFEST} and {ARGS} of an rlft checkpoint"
    if not isinstance(state.get("files"), dict):
        return _ONLY_WEIGHTS
    for folder, files in ((path, manifest["files"]), (path / STATE, state["files"])):
        for name, size in files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                return f"{name} is missing or incomplete"
    if broken := damaged(listed(path, ".json") | listed(path / STATE, ".json")):
        return f"{broken[0].name} is missing or damaged"
    return None if has_progress else f"{PROGRESS} is missing"


def check_files(folder: Path) -> None:
    """Of a checkpoint that serves as a model or an adapter. It may have been relieved of its held-out rows."""
    if paths := damaged({path: checksum for path, checksum in listed(folder).items() if path.exists()}):
        raise UserError(
            f"{paths[0]} is damaged: its checksum is not the one that was saved. Copy it again, or use another "
            f"checkpoint. If you changed it on purpose, delete {folder / MANIFEST}."
        )


def listed(folder: Path, suffix: str = "") -> dict[Path, str]:
    """The checksums in a folder's manifest, if it has any, for its files of one kind."""
    with suppress(UserError, AttributeError):
        saved = read_json(folder / MANIFEST).get("checksums", {}).items()
        return {folder / Path(name).name: checksum for name, checksum in saved if name.endswith(suffix)}
    return {}


def damaged(expected: Mapping[Path, str]) -> list[Path]:
    return [path for path, found in checksums(expected).items() if found != expected[path]]


def checksums(paths: Collection[Path]) -> dict[Path, str | None]:
    """None for a file that cannot be read. Tensors come in files of 2 GiB, so threads keep a fast disk busy."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(_checksum, paths), strict=True))


def _checksum(path: Path) -> str | None:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
    return None

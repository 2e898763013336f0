"""Find checkpoints and tell whether they are whole, without torch. docs/checkpoints.md describes the format."""

import hashlib
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rlft.errors import UserError
from rlft.files import read_json, write_json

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

    def check(self, sources: Iterable[tuple[str, str]], share: Callable[[list], Iterable]) -> None:
        """That a run goes on with the weights that it had. `share` picks this rank's files, so each is read once."""
        for (name, fingerprint), before in zip(sources, self.sources, strict=False):
            if fingerprint != before:
                raise UserError(
                    f"{self.path} was trained with other weights than {name} now holds. Put them back. "
                    f'To go on with these on purpose, delete "sources" from {self.path / MANIFEST}.'
                )
        if path := _damaged(share(_listed(self.path, ".safetensors") + _listed(self.path / STATE, ".safetensors"))):
            older = [p for step, p in checkpoints_in(self.path.parent).items() if step < self.step and not flaw(p)]
            raise UserError(
                f"Cannot resume from {self.path}: {path.name} is damaged, as its checksum shows. Copy it again"
                + (f", or give --resume_from_checkpoint {older[-1]}" if older else ".")
            )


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
    if broken := _damaged(_listed(path, ".json") + _listed(path / STATE, ".json")):
        return f"{broken.name} is missing or damaged"
    return None if has_progress else f"{PROGRESS} is missing"


def check_files(folder: Path) -> None:
    """Of a checkpoint that serves as a model or an adapter. It may have been relieved of its held-out rows."""
    if broken := _damaged((path, checksum) for path, checksum in _listed(folder) if path.exists()):
        raise UserError(
            f"{broken} is damaged: its checksum is not the one that was saved. Copy it again, or use another "
            f"checkpoint. If you changed it on purpose, delete {folder / MANIFEST}."
        )


def write_manifest(folder: Path, **facts: Any) -> None:
    """Sizes show at once that a checkpoint was copied in part. Its configs and options may be edited."""
    tensors = sorted(folder.glob("*.safetensors"))
    checked = [*tensors, *folder.glob(HELD_OUT), *folder.glob(PROGRESS)]
    with ThreadPoolExecutor() as pool:  # tensors come in files of 2 GiB, so threads keep a fast disk busy
        sums = {path.name: checksum for path, checksum in zip(checked, pool.map(_checksum, checked), strict=True)}
    write_json(folder / MANIFEST, facts | {"files": {p.name: p.stat().st_size for p in tensors}, "checksums": sums})


def _listed(folder: Path, suffix: str = "") -> list[tuple[Path, str]]:
    """The checksums in a folder's manifest, if it has any, for its files of one kind."""
    with suppress(UserError, AttributeError):
        saved = read_json(folder / MANIFEST).get("checksums", {}).items()
        return [(folder / Path(name).name, checksum) for name, checksum in saved if name.endswith(suffix)]
    return []


def _damaged(expected: Iterable[tuple[Path, str]]) -> Path | None:
    """The first file that has another checksum, or cannot be read."""
    with ThreadPoolExecutor() as pool:
        jobs = [(path, checksum, pool.submit(_checksum, path)) for path, checksum in expected]
    return next((path for path, checksum, job in jobs if job.exception() or job.result() != checksum), None)


def _checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]

"""Find checkpoints and tell whether they are whole, without torch. docs/checkpoints.md describes the format."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlft.checkpoints.checksums import MANIFEST, damaged, listed
from rlft.errors import UserError
from rlft.files import read_json

FORMAT_VERSION = 2
ARGS, HELD_OUT, STATE, PROGRESS = "args.json", "held_out.json", "state", "progress.json"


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
    options: dict[str, Any]

    @classmethod
    def newest_in(cls, folder: Path) -> "Saved | None":
        """Of a run's folder, or of the runs in it. None if there is no checkpoint at all."""
        runs = [list(checkpoints_in(run).values())[::-1] for run in (folder, *runs_in(folder))]
        usable = [path for paths in runs if (path := next((path for path in paths if not flaw(path)), None))]
        if usable:
            return cls.at(max(usable, key=lambda path: ((path / MANIFEST).stat().st_mtime, path)))
        return next((cls.at(paths[0]) for paths in runs if paths), None)  # raises, and says why

    @classmethod
    def at(cls, path: Path) -> "Saved":
        if reason := flaw(path):
            raise UserError(
                f"Cannot resume from {path}: {reason}. "
                "To start a new run from a checkpoint's weights, give it as --model, or as --adapters for LoRA."
            )
        manifest = read_json(path / MANIFEST)
        return cls(path.resolve(), manifest["step"], manifest["batch"], manifest["prompts"], read_json(path / ARGS))


def flaw(path: Path) -> str | None:
    """Why training cannot go on from this checkpoint. Its tensors' checksums wait until they are restored."""
    try:
        manifest, state, options = map(read_json, (path / MANIFEST, path / STATE / MANIFEST, path / ARGS))
    except UserError as error:
        return str(error)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:  # never passed over for an older checkpoint
        raise UserError(f"{path} has format {version}, and this rlft reads up to {FORMAT_VERSION}. Upgrade rlft.")
    kinds = {"format_version": int, "step": int, "batch": dict, "prompts": str, "files": dict}
    if not all(isinstance(manifest.get(key), kind) for key, kind in kinds.items()) or not options:
        return f"it lacks the {MANIFEST} and {ARGS} of an rlft checkpoint"
    if not isinstance(state.get("files"), dict):
        return "it holds only weights, as with --save_only_model"
    for folder, files in ((path, manifest["files"]), (path / STATE, state["files"])):
        for name, size in files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                return f"{name} is missing or incomplete"
    if broken := damaged(listed(path, ".json") | listed(path / STATE, ".json")):
        return f"{broken[0].name} is missing or damaged"
    try:  # where there is no checksum
        return None if "checksums" in state or read_json(path / STATE / PROGRESS) else f"{PROGRESS} is missing"
    except UserError:
        return f"{PROGRESS} is damaged"

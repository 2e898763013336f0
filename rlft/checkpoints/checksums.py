"""Checksums of a checkpoint's files, which show damage that leaves a file's size as it was."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from rlft.errors import UserError

MANIFEST = "checkpoint.json"


def checksums(paths: Iterable[Path]) -> list[str | None]:
    """None for a file that cannot be read. Tensors come in files of 2 GiB, so threads keep a fast disk busy."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_checksum, paths))


def _checksum(path: Path) -> str | None:
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
    except OSError:
        return None


def listed(folder: Path, suffix: str) -> dict[Path, str]:
    """The checksums in a folder's manifest for its files of one kind. rlft 0.1 wrote none."""
    try:
        saved = json.loads((folder / MANIFEST).read_bytes())["checksums"].items()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return {folder / Path(name).name: checksum for name, checksum in saved if name.endswith(suffix)}


def damaged(expected: Mapping[Path, str]) -> list[Path]:
    return [path for path, found in zip(expected, checksums(expected), strict=True) if found != expected[path]]


def check_weights(folder: Path) -> None:
    if paths := damaged(listed(folder, ".safetensors")):
        raise UserError(
            f"{paths[0]} is damaged: its checksum is not the one that was saved. Copy it again, or use another "
            f"checkpoint. If you changed it on purpose, delete {folder / MANIFEST}."
        )

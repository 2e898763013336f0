"""Reading JSON, and writing so that a file or a folder is either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlft.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it holds no JSON object.")
    return content


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    with published(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # as JSON writes a lone surrogate


@contextmanager
def published(target: Path, draft: Path | None = None) -> Iterator[Path]:
    """The file, folder or link that the block makes becomes `target` once it is on the disk, or is removed."""
    draft = draft or draft_of(target)
    try:
        yield draft
        for path in (*([] if draft.is_symlink() else draft.rglob("*")), draft):
            if path.suffix == ".safetensors":  # which safetensors makes private
                with suppress(OSError):  # a mounted bucket has no modes
                    path.chmod(draft.stat().st_mode & 0o666)
            flush(path)
        draft.replace(target)
        flush(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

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
    draft = draft_of(path)
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # which is how JSON writes a lone surrogate
    draft.replace(path)


@contextmanager
def published(target: Path, draft: Path) -> Iterator[Path]:
    """What the block writes to `draft` becomes `target` all at once, when it is on the disk, or else is removed."""
    try:
        draft.mkdir()
        yield draft
        for path in draft.rglob("*.safetensors"):  # which safetensors makes private
            with suppress(OSError):  # a mounted bucket has no modes
                path.chmod(draft.stat().st_mode & 0o666)
        for path in (*draft.rglob("*"), draft):
            flush(path)
        draft.rename(target)
        flush(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def draft_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

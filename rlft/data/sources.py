"""Turns an entry of --dataset, `[hf::]name[:subset][#count]`, into rows."""

import difflib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlft.data.files import SUFFIXES, IsHeader, Rows, numbered, read_file
from rlft.errors import UserError

logger = logging.getLogger(__name__)

MAX_COUNT = 10**8
_SPEC = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<name>.*?)(?::(?P<subsets>[^:#]+))?(?:#(?P<count>[^#/]*))?", re.I | re.S)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "test", "train")


@dataclass(frozen=True)
class Source:
    name: str
    subsets: tuple[str, ...] = ()
    count: int | None = None

    @classmethod
    def parse(cls, spec: str) -> "Source":
        if _exists(spec):
            return cls(spec)
        match = _SPEC.fullmatch(spec)
        assert match
        hub, name, subsets, count = match.groups()
        if hub and hub.lower() == "ms":
            raise UserError(f"Dataset {spec}: ModelScope is not supported. Give a Hugging Face id or a local copy.")
        if count is not None and not (re.fullmatch("[0-9]{1,9}", count) and 0 < int(count) <= MAX_COUNT):
            raise UserError(f"Dataset {spec}: the count after # must be a whole number from 1 to {MAX_COUNT:,}.")
        if subsets and _exists(f"{name}:{subsets}"):
            name, subsets = f"{name}:{subsets}", None
        return cls(name, tuple(subsets.split("/")) if subsets else (), int(count) if count else None)

    def rows(self, splits: tuple[str, ...], is_header: IsHeader) -> Rows:
        """All rows; from a folder or the hub, those of the first of `splits` that it has."""
        path = Path(self.name).expanduser()
        if _exists(self.name) and not path.is_dir():
            if self.subsets:
                raise UserError(f"{path} is a single file, so it has no subset {self.subsets[0]!r}.")
            yield from read_file(path, is_header)
        elif _exists(self.name) or (_HUB_ID.fullmatch(self.name) and path.suffix.lower() not in SUFFIXES):
            for subset in self.subsets or (None,):
                yield from self._collection_rows(path, subset, splits, is_header)
        else:
            siblings = [str(other) for other in path.parent.glob("*")] if _exists(str(path.parent)) else []
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(str(path), siblings, 1, 0.8))
            raise UserError(f"Dataset {self.name!r}: no such file or folder, and not a hub id like owner/name.{hint}")

    def _collection_rows(self, path: Path, subset: str | None, splits: tuple[str, ...], is_header: IsHeader) -> Rows:
        # `datasets` has no common base class for a missing repository, a bad card, a network failure and the rest.
        try:
            files = _folder_files(path, subset, splits) if path.is_dir() else []
            table = [] if files else load_table(str(path), subset, splits)
        except Exception as error:
            kind = "this folder" if path.is_dir() else "it from the hub, and no local file has this name"
            raise UserError(f"Dataset {self.name}: cannot load {kind}. {error}") from None
        for file in files:
            yield from read_file(file, is_header)
        yield from numbered(table, f"{self.name}:{subset}" if subset else self.name)


def _exists(name: str) -> bool:
    return (
        0 < len(name) < 4096 and all(len(part) < 256 for part in Path(name).parts) and Path(name).expanduser().exists()
    )


def _pick_split(available: list[str], wanted: tuple[str, ...]) -> str:
    for split in (*wanted, *(available if len(available) == 1 else ())):
        if split in available:
            return split
    raise UserError(f"It has the splits {', '.join(available)}, but no {wanted[0]}. Name one of its files instead.")


def _saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _folder_files(folder: Path, subset: str | None, splits: tuple[str, ...]) -> list[Path]:
    """The files of a split, as `datasets` resolves them; none if their format is one that only it reads."""
    import datasets

    if _saved_to_disk(folder):
        return []
    by_split = datasets.load_dataset_builder(str(folder.resolve()), subset).config.data_files
    if not (folder / "README.md").exists():  # without a card, `datasets` guesses from the names
        used = {Path(file).name for files in by_split.values() for file in files}
        if unused := sorted(f.name for f in folder.iterdir() if f.suffix.lower() in SUFFIXES and f.name not in used):
            logger.warning("Not reading %s from %s. To use a file, name it in --dataset.", ", ".join(unused), folder)
    files = [Path(file) for file in by_split[_pick_split([str(split) for split in by_split], splits)]]
    return files if all(file.suffix.lower() in SUFFIXES for file in files) else []


def load_table(name: str, subset: str | None, splits: tuple[str, ...]) -> Any:
    """A split through `datasets`, whose file locks make this safe for several ranks at once."""
    import datasets

    saved = _saved_to_disk(Path(name))
    loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset)
    if isinstance(loaded, datasets.DatasetDict):
        split = _pick_split([str(split) for split in loaded], splits)
        loaded = loaded[split]
        if not saved and loaded.info.builder_name == "csv":
            as_text = datasets.Features({column: datasets.Value("string") for column in loaded.column_names})
            loaded = datasets.load_dataset(name, subset, split=split, features=as_text, keep_default_na=False)
    return (row for batch in loaded.with_format("arrow").iter(1024) for row in batch.to_pylist())

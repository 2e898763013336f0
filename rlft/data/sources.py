"""Turns an entry of --dataset, `[hf::]name[:subset][#count]`, into rows."""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from rlft.data.columnar import BATCH_ROWS, batch_rows
from rlft.data.files import SUFFIXES, format_of, read_file
from rlft.data.folders import glob_files, matching, mixed_splits, subsets_of
from rlft.data.rows import IsHeader, Row, Rows, numbered
from rlft.data.splits import UNNAMED, pick_split
from rlft.errors import UserError

logger = logging.getLogger(__name__)

MAX_COUNT = 10**8
_SPEC = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<name>.*?)(?::(?P<subsets>[^:#]+))?(?:#(?P<count>[^#/]*))?", re.I | re.S)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Source:
    name: str
    subsets: tuple[str, ...] = ()  # each a subset, a split, subset@split, or a workbook's sheet
    count: int | None = None
    _named: set[str] = field(default_factory=set, compare=False, repr=False)  # a count reads the rows twice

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
        path, exists = Path(self.name).expanduser(), _exists(self.name)
        for subset in self.subsets or (None,):
            if exists and not path.is_dir():
                yield from read_file(path, is_header, subset)
            elif exists:
                for file in self._folder_files(path, subset, splits):
                    yield from read_file(file, is_header)
            elif _HUB_ID.fullmatch(self.name) and not format_of(path):
                with self._loading("it from the hub, and no local file has this name"):
                    table = load_table(self.name, subset, splits)
                yield from numbered(table, f"{self.name}:{subset}" if subset else self.name)
            else:
                for file in self._matching_files(path):
                    yield from read_file(file, is_header, subset)

    def _folder_files(self, folder: Path, choice: str | None, wanted: tuple[str, ...]) -> list[Path]:
        with self._loading("this folder"):
            subsets = subsets_of(folder)
            subset, _, split = (part or None for part in (choice or "").partition("@"))
            if subset not in subsets and not split:
                subset, split = None, subset
            if subset not in subsets:
                raise ValueError(f"After the colon, name one of its subsets: {[*filter(None, subsets)]}.")
            if not (splits := subsets[subset]):
                raise UserError(f"It has no file that ends in one of {', '.join(SUFFIXES)}.")
            split = pick_split(splits, wanted, split, _before_split(self.name, subset))
            if not (paths := splits[split]):
                raise UserError(f"No file that can be read matches what its card gives for the split {split}.")
        elsewhere = {path for each in subsets.values() for name in each if name != UNNAMED for path in each[name]}
        others = sorted(set(matching(folder)).difference(paths))
        self._name([path for path in others if path not in elsewhere], folder)
        if rest := [path for path in others if path in elsewhere]:
            logger.info("Reading %s from %s. Other splits or subsets have %s.", _some(paths), folder, _some(rest))
        return [folder / path for path in paths]

    def _matching_files(self, pattern: Path) -> list[Path]:
        is_pattern = re.search(r"[*?[]", self.name) and _is_short(self.name)
        folder, paths = glob_files(pattern) if is_pattern else (pattern, [])
        if not (readable := [folder / path for path in paths if format_of(path)]):
            siblings = [str(other) for other in pattern.parent.glob("*")] if _exists(str(pattern.parent)) else []
            near = difflib.get_close_matches(str(pattern), siblings, 1, 0.8)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UserError(f"Dataset {self.name!r}: no such file or folder, and not a hub id like owner/name.{hint}")
        self._name([path for path in paths if not format_of(path)], folder)
        return readable

    def _name(self, unread: list[PurePath], folder: Path) -> None:
        if unread and (names := _some(unread)) not in self._named:
            self._named.add(names)
            logger.warning("Not reading %s from %s. To use a file, name it in --dataset.", names, folder)

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"Dataset {self.name}: {error}") from None
        except Exception as error:  # a missing repository, a bad card and a network failure have no common base class
            raise UserError(f"Dataset {self.name}: cannot load {what}. {error}") from None


def _is_short(name: str) -> bool:
    return 0 < len(name) < 4096 and all(len(part) < 256 for part in Path(name).parts)


def _exists(name: str) -> bool:
    return _is_short(name) and Path(name).expanduser().exists()


def _some(paths: Sequence[PurePath]) -> str:
    return ", ".join(map(str, paths[:20])) + (f" and {len(paths) - 20} more files" if len(paths) > 20 else "")


def _before_split(name: str, subset: str | None) -> str:
    return f"{name}:{subset}@" if subset else f"{name}:"


def load_table(name: str, choice: str | None, wanted: tuple[str, ...]) -> Iterator[Row]:
    """A split through `datasets`, whose file locks make this safe for several ranks at once."""
    import datasets

    subset, _, split = (part or None for part in (choice or "").partition("@"))
    try:
        builder = datasets.load_dataset_builder(name, subset)
    except ValueError:  # no such subset, so the name may be a split's
        if split or not subset:
            raise
        builder, subset, split = datasets.load_dataset_builder(name), None, subset
    builder.download_and_prepare()
    loaded = builder.as_dataset()
    is_named, split = bool(split), pick_split(map(str, loaded), wanted, split, _before_split(name, subset))
    table, urls = loaded[split], (builder.config.data_files or {}).get(split, ())
    if not is_named and urls:  # without a card, `datasets` takes trainSet and testSet for one split
        root = os.path.commonpath([PurePath(url).parent for url in urls])
        if mixture := mixed_splits(PurePath(url).relative_to(root) for url in urls):
            raise UserError(
                f"Its {split} split has {mixture}. If that is right, give {_before_split(name, subset)}{split}"
            )
    if table.info.builder_name == "csv":
        as_text = datasets.Features({column: datasets.Value("string") for column in table.column_names})
        table = datasets.load_dataset(name, subset, split=split, features=as_text, keep_default_na=False)
    return batch_rows(table.with_format("arrow").iter(BATCH_ROWS))

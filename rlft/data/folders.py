"""Sorts the files of a folder into splits: by `save_to_disk`'s index, by a dataset card, or else by their names."""

import glob
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from rlft.data.files import SUFFIXES, format_of
from rlft.data.splits import KEYWORDS, UNNAMED, kinds_of
from rlft.errors import UserError

Splits = dict[str, list[PurePath]]  # paths within the folder

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(txt|rst|cff))?|.*\.(md|py|sh|ipynb|ya?ml|lock)|~\$.*"
    r"|(config|dataset_infos?|dataset_dict|state)\.json|dummy_data\.zip",
    re.I,
)
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names them
_FAMILIES = {".ndjson": ".jsonl", ".json": ".jsonl", ".tsv": ".csv", ".feather": ".arrow"}


def matching(folder: Path, pattern: str = "**") -> list[PurePath]:
    """The files that could hold data, sorted by name. The folder's own name is no pattern."""
    names = sorted(set(glob.glob(pattern, root_dir=folder, recursive=True)))  # noqa: PTH207 (Path.glob differs on **)
    paths = [path for path in map(PurePath, names) if not any(part.startswith("__") for part in path.parent.parts)]
    return [path for path in paths if not _NOT_DATA.fullmatch(path.name) and not (folder / path).is_dir()]


def subsets_of(folder: Path) -> dict[str | None, Splits]:
    """The default subset, if there is one, is also under None."""
    if (index := folder / "dataset_dict.json").exists():
        return {None: {split: _saved(folder, split) for split in json.loads(index.read_bytes())["splits"]}}
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return {None: {UNNAMED: _saved(folder, "")}}
    configs = _card_configs(folder)
    if not configs:
        return {None: _by_name(folder, PurePath())}
    subsets: dict[str | None, Splits] = {}
    for config in configs:
        subsets[name := str(config["config_name"])] = _declared(folder, config)
        if len(configs) == 1 or name == "default" or config.get("default"):
            subsets[None] = subsets[name]
    return subsets


def _saved(folder: Path, split: str) -> list[PurePath]:
    state = json.loads((folder / split / "state.json").read_bytes())
    return [PurePath(split, file["filename"]) for file in state["_data_files"]]


def _card_configs(folder: Path) -> list[dict[str, Any]]:
    from huggingface_hub import metadata_load

    card = folder / "README.md"
    return (card.exists() and (metadata_load(card) or {}).get("configs")) or []


def _declared(folder: Path, config: dict[str, Any]) -> Splits:
    """A card's `data_files` is a pattern, a list of them, or a list of splits with theirs."""
    within, entries = PurePath(config.get("data_dir") or ""), _as_list(config.get("data_files") or [])
    if not entries:
        return _by_name(folder, within)
    if not isinstance(entries[0], dict):
        entries = [{"split": "train", "path": entries}]
    return {
        str(entry["split"]): [
            within / path
            for pattern in _as_list(entry["path"])
            for path in matching(folder / within, pattern)
            if format_of(path)
        ]
        for entry in entries
    }


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_name(folder: Path, within: PurePath) -> Splits:
    paths = [path for path in matching(folder / within) if format_of(path)]
    paths = [path for path in paths if format_of(path) != ".txt"] or paths  # beside other data, these are notes
    splits: Splits = defaultdict(list)
    for path in paths:
        splits[split_of(path)].append(path)
    return {split: [within / path for path in _best_named(files, split)] for split, files in splits.items()}


def _best_named(paths: list[PurePath], split: str) -> list[PurePath]:
    """A split's files as `datasets` chooses and orders them: its shards, or else its folders, or else its files."""
    edge = "[-._ 0-9]"
    in_folder, in_name = ["(^|/){0}/", "(^|/){0}{1}.*/", "{1}{0}/", "{1}{0}{1}.*/"], ["(^|/){0}{1}", "{1}{0}{1}"]
    words = KEYWORDS.get(split, ())
    tiers = [[shape.format(word, edge) for word in words for shape in shapes] for shapes in (in_folder, in_name)]
    for patterns in ([f"^{_SHARD.pattern}"], *tiers):
        if found := [path for pattern in patterns for path in paths if re.search(pattern, path.as_posix())]:
            return _commonest_format(list(dict.fromkeys(found)))
    return _commonest_format(paths)


def split_of(path: PurePath) -> str:
    """A folder's name counts before the file's."""
    if shard := _SHARD.fullmatch(path.as_posix()):
        return shard[1]
    kinds = kinds_of(str(path.parent))
    if len(kinds) != 1:
        kinds = kinds_of(path.name) or kinds
    return "_".join(kind for kind in KEYWORDS if kind in kinds)


def _commonest_format(paths: list[PurePath]) -> list[PurePath]:
    """Files in another format are often copies of the same rows."""
    formats = [format_of(path) or "" for path in paths]
    counts = Counter(formats)
    best = min(counts, key=lambda suffix: (-counts[suffix], SUFFIXES.index(suffix)))
    return [
        path for path, its in zip(paths, formats, strict=True) if _FAMILIES.get(its, its) == _FAMILIES.get(best, best)
    ]


def glob_files(pattern: Path) -> tuple[Path, list[PurePath]]:
    """The deepest folder that exists as it is written, and the files in it that match the rest."""
    folder = next(parent for parent in pattern.parents if parent.is_dir())
    paths = matching(folder, str(pattern.relative_to(folder)))
    if mixture := mixed_splits(filter(format_of, paths)):
        raise UserError(f"Dataset {pattern} matches {mixture}. Narrow the pattern, or name each file.")
    return folder, paths


def mixed_splits(paths: Iterable[PurePath]) -> str | None:
    """Says so if some of the files are named as held-out data and others are not."""
    sides = {bool(kinds_of(split_of(path)) - {"train"}): path for path in paths}
    return f"both {sides[False]} and {sides[True]}, which is named as held-out data" if len(sides) > 1 else None

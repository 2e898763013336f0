"""Imports users' Python files, and stands in for the parts of ms-swift that they import."""

import hashlib
import importlib.util
import logging
import pkgutil
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from rlft.arguments.values import did_you_mean
from rlft.errors import UserError

# These are named and not imported, so that a plugin loads only what it uses.
_TURNS = ("Env", "GYMScheduler", "MultiTurnScheduler", "RolloutInferRequest", "envs", "multi_turns", "tools")
_SWIFT_NAMES = {
    **{name: f"rlft.turns:{name}" for name in _TURNS},
    **{name: f"rlft.rewards:{name}" for name in ("ORM", "AsyncORM", "orms")},
    **{name: f"rlft.rewards.builtin:{name}" for name in ("Format", "SoftOverlong")},
    "MathAccuracy": "rlft.rewards.builtin:Accuracy",
    "CosineReward": "rlft.rewards.builtin:Cosine",
    "RepetitionPenalty": "rlft.rewards.builtin:Repetition",
}
_DATASET_NAMES = ("ms_dataset_id", "hf_dataset_id", "dataset_path", "dataset_name")
_registered: set[str] = set()


def load_plugins(paths: Iterable[str]) -> None:
    """Import each file, once per process. Plugins register rewards, objectives and tools as they load."""
    for path in paths:
        load_file(path)


def load_file(path: str) -> ModuleType:
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"{path}: no such file.")
    # Two plugins may share a file name with each other, or with an installed module.
    name = f"rlft_plugin_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(file))
        module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(file)))
        module.__file__ = str(file)
        sys.modules[name] = module
        try:
            with importing(path, file.parent):
                loader.exec_module(module)
        except UserError:
            del sys.modules[name]
            raise
    return sys.modules[name]


def find_named(entry: str | Callable, registry: Mapping[str, Any], kind: str) -> Any:
    """The function or class that an entry of an option such as --reward_funcs stands for."""
    if callable(entry):
        return entry
    if entry in registry:
        return registry[entry]
    path, _, attribute = entry.rpartition(":")
    if path.endswith(".py"):
        module = load_file(path)
        if not hasattr(module, attribute):
            raise UserError(f"{path} defines no {attribute!r}.{did_you_mean(attribute, vars(module))}")
        found = getattr(module, attribute)
    elif ("." in entry or path) and not entry.endswith(".py"):
        with importing(f"the {kind} {entry}", Path.cwd()):
            found = _resolve(entry)
    else:
        raise UserError(
            f"Unknown {kind} {entry!r}.{did_you_mean(entry, registry)} Known: {', '.join(registry) or 'none'}. "
            "Give your own as file.py:name or module.name, or register it in --external_plugins."
        )
    if not callable(found):
        raise UserError(f"The {kind} {entry} is a {type(found).__name__}, not a function or a class.")
    return found


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        # pkgutil takes a submodule that fails to import for a missing attribute, and drops the cause.
        package: Any = error.obj
        if hasattr(package, "__path__") and (spec := importlib.util.find_spec(f"{package.__name__}.{error.name}")):
            importlib.import_module(spec.name)
        raise


def refuse_registered(datasets: Iterable[str]) -> None:
    """A plugin may register any dataset that the run does not use. ms-swift matches them by their last name."""
    for dataset in datasets:
        if Path(re.sub(r"(:[^:/]*)?(#\d+)?$", "", dataset)).name in _registered:
            raise UserError(
                f"A plugin registers the dataset {dataset}, and rlft would read it without that registration's "
                "preprocessing. Save the prepared rows to a file, or remove the registration and use --columns."
            )


@contextmanager
def importing(what: str, folder: Path) -> Iterator[None]:
    """Run a user's imports: modules in `folder` and `swift` resolve, and a failure becomes a short message."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        with swift_stand_in():
            yield
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import {what}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """An exception in one line, with the innermost place in the user's own code."""
    libraries = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    text = "".join(char if char.isprintable() else " " for char in str(error)[:500])  # it may quote a completion
    return f"{type(error).__name__}: {text}{where}"


@contextmanager
def swift_stand_in() -> Iterator[None]:
    """Make `swift.*` importable. An installed ms-swift is hidden meanwhile, as it has registries of its own."""

    def take_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "swift"}

    hidden, finder = take_modules(), _SwiftFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        take_modules()
        sys.modules.update(hidden)


class _SwiftFinder(MetaPathFinder, Loader):
    """ms-swift moved its names between releases, so every `swift.*` module here has all of them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "swift" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            register_dataset=_register_dataset,
            get_logger=_get_logger,
            __all__=[*_SWIFT_NAMES, "register_dataset", "get_logger"],
            __getattr__=partial(_swift_name, module.__name__),
        )


def _get_logger(*args: Any, **kwargs: Any) -> Any:
    logger: Any = logging.LoggerAdapter(logging.getLogger("rlft.plugin"))
    once = cache(logger.log)
    logger.info_once = lambda message, **_: once(logging.INFO, message)
    logger.warning_once = lambda message, **_: once(logging.WARNING, message)
    return logger


class _Description:
    """Part of a dataset's registration, which is never run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.given = dict(zip(_DATASET_NAMES, args, strict=False)) | kwargs


def _register_dataset(dataset_meta: _Description, **kwargs: Any) -> None:
    if dataset_meta.given.keys() - set(_DATASET_NAMES):  # names alone change no row
        _registered.update(Path(name).name for key in _DATASET_NAMES if (name := dataset_meta.given.get(key)))


def _swift_name(module: str, name: str) -> Any:
    """A plugin often holds more than the reward in use. What we lack can be imported and subclassed, but not used."""
    if name in _SWIFT_NAMES:
        return pkgutil.resolve_name(_SWIFT_NAMES[name])
    if name.startswith("__"):
        raise AttributeError(name)
    if name in ("rm_plugins", "context_managers", "prms") or name.endswith(("_map", "_mapping")):
        return {}  # a registry, whose entries only a refused flag could choose
    if name in ("DatasetMeta", "SubsetDataset") or name.endswith("Preprocessor"):
        return type(name, (_Description,), {})

    def refuse(cls: type, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"rlft has no equivalent of {module}.{name}")

    return type(name, (), {"__new__": refuse})

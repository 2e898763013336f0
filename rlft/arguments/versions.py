"""Refuse a library that is older than `requirements/base.txt` allows, without importing it."""

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def floor(package: str) -> SpecifierSet:
    try:
        lines = metadata.requires("rlft") or []
    except metadata.PackageNotFoundError:  # running from a checkout that was never installed
        lines = (Path(__file__).parents[2] / "requirements" / "base.txt").read_text().splitlines()
    requirements = (Requirement(line) for line in lines if line.startswith(package))
    return next(requirement.specifier for requirement in requirements if requirement.name == package)


def version_problems(package: str, *, needed_by: str | None = None) -> Iterator[str]:
    """A package that is too old is always a problem. A missing one is, if the option `needed_by` asks for it."""
    needed = f"{package}{floor(package)}"
    mend = f"Run: pip install --upgrade '{needed}'"
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        if needed_by:
            yield f"--{needed_by} needs {needed}, which is not installed. {mend}"
        return
    if not floor(package).contains(installed, prereleases=True):
        yield f"{package} {installed} is installed, but rlft needs {needed}. {mend}"

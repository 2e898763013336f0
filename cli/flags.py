"""Split a command line as ms-swift does: `[RECIPE] --flag value --list a b --switch`."""

import re
from collections.abc import Sequence
from typing import Any

from rlft.errors import UserError

FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def split_flags(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The recipe's path, if any, and the flags: each with its text, a list of several, or True for none."""
    recipes: list[str] = []
    given: dict[str, list[str]] = {}
    values = recipes
    for word in words:
        if flag := FLAG.fullmatch(word):
            values = given[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        else:
            values.append(word)
    if given.get("config") == []:
        raise UserError("--config takes a recipe file, but has no value.")
    recipes += given.pop("config", [])
    if len(recipes) > 1:
        raise UserError(
            f"Expected at most one recipe, but got {', '.join(map(repr, recipes))}. Options start with two dashes."
        )
    flags = {name: texts[0] if len(texts) == 1 else texts or True for name, texts in given.items()}
    return next(iter(recipes), None), flags

"""Rewards written as classes, under the names that ms-swift plugins import."""

from typing import Any


class ORM:
    """Built once with the run's options, then called as `reward(completions, **columns)` with completions as text."""

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """An ORM whose `__call__` is a coroutine."""


# Rewards by the names that --reward_funcs uses. Plugins add theirs, and may replace a built-in one.
orms: dict[str, Any] = {}

"""Rewards written as classes, under the names that ms-swift plugins import."""

from typing import Any


class ORM:
    """Built once with the run's options, then called as `reward(completions, **columns)` with completions as text."""

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    """An ORM whose `__call__` is a coroutine."""


# Plugins add their rewards here, under the names that --reward_funcs uses.
orms: dict[str, Any] = {}

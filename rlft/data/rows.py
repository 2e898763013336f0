"""What every reader of a dataset gives."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # (source, row)
IsHeader = Callable[[list[str]], bool]  # whether these column names include a prompt


class BadRow(ValueError):
    """A row gives no usable prompt. The caller adds where the row is."""


def numbered(rows: Iterable[Row], name: str) -> Rows:
    """Sources for formats that have no lines."""
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))

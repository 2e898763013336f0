"""A JSON file that is one object with the rows inside: {"data": [...]}, and what pandas and `datasets` write."""

import logging
from typing import Any

from rlft.data.rows import IsHeader, Row
from rlft.errors import UserError

logger = logging.getLogger(__name__)


def rows_within(document: Row, name: str, is_header: IsHeader) -> list[Row] | None:
    """None if the object is itself a row."""
    values, has_prompt = list(document.values()), is_header(list(document))
    if values and all(isinstance(value, dict) and value for value in values):
        if not has_prompt and is_header(list(values[0])):  # rows by their ids
            return values
        if all(value.keys() == values[0].keys() for value in values):  # pandas' default: columns by their index
            return [{column: cells[index] for column, cells in document.items()} for index in values[0]]
    if _is_matrix(values) and any(is_header([key]) and isinstance(document[key][0], str) for key in document):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    columns, data = document.get("columns"), document.get("data")
    if isinstance(data, list) and _is_matrix([columns, *data]):  # pandas' orient="split"
        return [dict(zip(map(str, document["columns"]), cells, strict=True)) for cells in data]
    keys = [key for key, value in document.items() if _holds_rows(value)]
    if has_prompt:  # as in {"conversations": [{"messages": ...}]}
        keys = [key for key in keys if is_header([key]) and is_header(list(document[key][0]))]
    if not keys:
        return None
    if len(keys) > 1:
        raise UserError(f"{name} has lists of rows under {' and '.join(keys)}. Save each as a file of its own.")
    if others := [key for key in document if key not in keys]:
        logger.warning("Reading the rows under %r in %s, and not %s.", keys[0], name, ", ".join(others[:10]))
    return document[keys[0]]


def _is_matrix(lists: list[Any]) -> bool:
    return all(isinstance(each, list) and 0 < len(each) == len(lists[0]) for each in lists)


def _holds_rows(value: Any) -> bool:
    """A list of objects that are not a conversation's turns."""
    is_objects = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    return bool(is_objects) and not value[0].keys() & {"role", "from"}

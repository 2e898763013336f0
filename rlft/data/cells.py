"""Reads a row's values alike from every format: a CSV cell holds a list as text, and pandas writes nothing as NaN."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from rlft.data.rows import BadRow, Row

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|developer|user|human|assistant|gpt|model|bot)["']""", re.I)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def parsed(value: Any, what: str) -> Any:
    """Text is taken as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadRow(f"{what} holds text that is not valid JSON ({error})") from None


def structured(row: Row, column: str, kind: type) -> Any:
    """A list or mapping, which a CSV cell holds as text."""
    value = parsed(row[column], f"column {column!r}")
    if not isinstance(value, kind):
        raise BadRow(f"column {column!r} must hold a {kind.__name__}, not {value!r:.80}")
    return value


def holds_messages(value: Any) -> bool:
    """Whether a value that may be plain text is a list, or a list of messages written as text."""
    if isinstance(value, str):
        return "{" in value and bool(_MESSAGES.match(value) and _ROLE.search(value))
    return isinstance(value, list)


def without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def leaves(value: Any) -> Iterator[Any]:
    """The plain values in nested lists and mappings."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list | dict):
            pending.extend(item.values() if isinstance(item, dict) else item)
        else:
            yield item

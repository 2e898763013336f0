"""Prompts whose parts lie in several columns. --prompt_format joins them, and without it no part is left out."""

import json
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rlft.data.cells import holds_messages, is_empty, leaves, parsed
from rlft.data.rows import BadRow, Row
from rlft.errors import UserError

COMPOSED = "composed_prompt"  # the column that --prompt_format adds

_BEFORE = re.compile(r"instructions?|contexts?|passages?|paragraph|article|documents?|story|background", re.I)
_AFTER = re.compile(r"inputs?|(answer_)?(choices|options)|(choice|option|op)[ _]?[a-j]|(choice|option)[ _]?\d", re.I)
_ONE_CHOICE = re.compile(r"(choice|option|op)?[ _]?([a-j\d])", re.I)
_CHOICES = re.compile(r"\s*(answer_)?(choices|options)\s*", re.I)


def composed(row: Row, prompt_format: str | None) -> Row:
    if prompt_format is None:
        return row
    texts = []
    for literal, column, _, _ in string.Formatter().parse(prompt_format.replace("\\n", "\n")):
        if column is not None and column not in row:
            raise UserError(f"--prompt_format needs the column {column!r}, but a row has only {list(row)[:30]}.")
        if column is not None and holds_messages(str(row[column])):
            raise UserError(f"--prompt_format joins text, but column {column!r} holds messages.")
        if column is not None and _CHOICES.fullmatch(column):
            _refuse_index(_value(column, row[column]), row)
        texts += [literal] if column is None else [literal, _shown(column, row[column])]
    text = "".join(texts)
    return row | {COMPOSED: text if all(texts[1::2]) else text.strip()}


def _refuse_index(choices: Any, row: Row) -> None:
    """An index may count from 0 or from 1, and a reply that picks the right letter would not match it."""
    for name in ("answer", "label", "solution") if isinstance(choices, list) and len(choices) <= 26 else ():
        if (gold := str(row.get(name))) in map(str, range(len(choices) + 1)) and gold not in map(str, choices):
            raise UserError(
                f"--prompt_format gives the choices letters, but column {name!r} holds the index {gold}. Write the "
                f"""letter there, or keep the index for your own reward: --columns '{{"{name}": "answer_index"}}'"""
            )


def _value(column: str, value: Any) -> Any:
    """A CSV cell holds a list of choices as text."""
    if isinstance(value, str) and value.startswith(("[", "{")) and _CHOICES.fullmatch(column):
        with suppress(BadRow):
            # NumPy prints a list without commas, which Python would read as one string.
            return value if re.search(r"""['"]\s+['"]""", value) else parsed(value, column)
    return value


def _shown(column: str, written: Any) -> str:
    """A list takes a line for each item. Choices get their own labels, or letters."""
    value = _value(column, written)
    if is_empty(value):
        return ""
    if isinstance(value, list) and not _CHOICES.fullmatch(column):
        return "\n".join(_shown(column, item) for item in value)
    if _CHOICES.fullmatch(column) and isinstance(value, list | dict):
        if isinstance(value, list):
            labels = string.ascii_uppercase if len(value) <= 26 else range(1, len(value) + 1)
            value = dict(zip(labels, value, strict=False))
        elif value.keys() == {"label", "text"} and len(value["label"]) == len(value["text"]):
            value = dict(zip(value["label"], value["text"], strict=True))
        return "\n".join(f"{label}. {_shown('', text)}" for label, text in value.items() if text is not None)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else str(value)


def part_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    """Those whose names say that the model needs them to answer."""
    letters = {"a", "b", "c", "d", "e"} if {"a", "b", "c"} <= {column.lower() for column in columns} else set()
    names = {column: column.strip() for column in columns}
    return tuple(c for c, n in names.items() if _BEFORE.fullmatch(n) or _AFTER.fullmatch(n) or n.lower() in letters)


def require_parts(row: Row, own: tuple[str, ...], parts: tuple[str, ...], prompt: str) -> None:
    """Joining is no safe default: `input` may be a program's test, and `context` only for a reward to read."""
    for column in parts:
        value = _value(column, row[column])
        if all(is_empty(leaf) or str(leaf).strip() in prompt for leaf in leaves(value)):
            continue
        before = [name for name in parts if _BEFORE.fullmatch(name.strip())]
        joined = format_for([*before, *own, *(name for name in parts if name not in before)])
        alone = format_for(own, r"\n")
        raise BadRow(
            f"column {column!r} looks like a part of the prompt, but the model would not see it. Join the columns "
            f"like this: {joined}. To leave it out, give {alone}"
        )


def format_for(columns: Sequence[str], between: str = r"\n\n") -> str:
    """A column that holds one choice gets its letter."""
    labels = (_ONE_CHOICE.fullmatch(column.strip()) for column in columns)
    fields = (f"{label[2].upper()}. " if label else "" for label in labels)
    return "--prompt_format '" + between.join(f"{a}{{{b}}}" for a, b in zip(fields, columns, strict=True)) + "'"

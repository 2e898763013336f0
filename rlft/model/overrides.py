"""Change attributes for the length of a pass, so that engines and exports always see the stock model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Override = tuple[Any, str, Any]  # owner, attribute, value
_ABSENT = object()


@contextmanager
def overridden(overrides: Iterable[Override]) -> Iterator[None]:
    undo = []
    try:
        for owner, name, value in overrides:
            attributes = owner.__dict__
            undo.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, previous in reversed(undo):
            if previous is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = previous

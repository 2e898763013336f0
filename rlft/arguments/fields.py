"""How an option is declared. Flags, YAML keys, help, checks and the options page all read these declarations."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any

REQUIRED: Any = MISSING


@dataclass(frozen=True)
class Spec:
    """Everything about an option but its name, type and default."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    aliases: tuple[str, ...] = ()
    # The option only has an effect while each named option holds one of these values.
    only_if: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    secret: bool = False


def option(default: Any, help: str, **spec: Any) -> Any:
    """Declare a field of a group. Lists are `tuple[...]`, choices are `Literal[...]`, mappings are `dict | None`."""
    return field(default=default, metadata={"spec": Spec(help, **spec)})


@dataclass(frozen=True, kw_only=True)
class Group:
    """A set of related options. The first line of a subclass's docstring is its title in help and docs."""

    def problems(self) -> Iterator[str]:
        """Yield a message for each conflict between this group's options."""
        yield from ()

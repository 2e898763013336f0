"""How an option is declared. Flags, YAML keys, help, checks and the options page all read these declarations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform, get_type_hints

REQUIRED: Any = MISSING
Condition = Mapping[str, tuple[Any, ...]]
Function = TypeVar("Function", bound=Callable)
_cached = cast("Callable[[Function], Function]", cache)  # mypy does not take a class as a cache's key


@dataclass(frozen=True)
class Spec:
    """Everything about an option but its name, type and default."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    aliases: tuple[str, ...] = ()
    # The option only has an effect while each named option holds one of these values. A function gets its name.
    only_if: Condition | Callable[[str], Condition] = field(default_factory=dict)
    secret: bool = False
    file: bool = False  # a .txt or .md file stands for its text, which a checkpoint then keeps
    folder: bool = False  # a folder is made absolute, so that a checkpoint finds it from anywhere
    single: bool = False  # a list, as in ms-swift, of which rlft takes one entry


def option(default: Any, help: str, **spec: Any) -> Any:
    """Declare a field of a group. Lists are `tuple[...]`, choices are `Literal[...]`, mappings are `dict | None`."""
    return field(default=default, repr=not spec.get("secret"), metadata={"spec": Spec(help, **spec)})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Arguments:
    """A set of related options. A subclass is a frozen dataclass, whose docstring begins with its title in the help.

    A field may be a group itself. The outermost group is a job, and all options in a job share one flat namespace.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)  # type: ignore[call-overload]

    def changed(self, *prefixes: str) -> list[str]:
        """This group's options that begin with one of these and are not at their default."""
        return [f.name for f in fields(self) if f.name.startswith(prefixes) and getattr(self, f.name) != f.default]

    @classmethod
    def defaults(cls, written: dict[str, Any]) -> dict[str, Any]:
        """The defaults that differ for a job with these options, which are still as they were written."""
        return {}

    @classmethod
    def foreign(cls, flags: dict[str, Any]) -> tuple[list[str], list[str], dict[str, Any]]:
        """Of the flags that this job lacks: notices and refusals for those of related jobs, and the others."""
        return [], [], flags

    def resolved(self) -> Self:
        """Fill in the defaults that depend on other options. Runs before `problems`, inner groups first."""
        return self

    def problems(self) -> Iterator[str]:
        """Yield a message for each conflict between this group's options."""
        yield from ()

    def notices(self) -> Iterator[str]:
        """Yield a line for each thing that is allowed, but that the user may not expect."""
        yield from ()

    def undecided(self) -> tuple[str, ...]:
        """Options whose value a plugin has yet to define, so that an `only_if` on them cannot be judged."""
        return ()


@dataclass(frozen=True)
class Option:
    """One declared option, and where it sits in its job."""

    name: str
    type: Any
    default: Any
    spec: Spec
    title: str
    path: tuple[str, ...]  # the fields that lead from the job to the option's group

    @property
    def condition(self) -> Condition:
        return self.spec.only_if(self.name) if callable(self.spec.only_if) else self.spec.only_if


@_cached
def inner_groups(group: type[Arguments]) -> dict[str, type[Arguments]]:
    hints = get_type_hints(group)
    return {each.name: hints[each.name] for each in fields(group) if "spec" not in each.metadata}


@_cached
def options_of(job: type[Arguments], path: tuple[str, ...] = ()) -> dict[str, Option]:
    """Every option of a job by name, in the order of declaration."""
    hints, title = get_type_hints(job), (job.__doc__ or "").splitlines()[0]
    options: dict[str, Option] = {}
    for each in fields(job):
        if "spec" in each.metadata:
            found = {each.name: Option(each.name, hints[each.name], each.default, each.metadata["spec"], title, path)}
        else:
            found = options_of(hints[each.name], (*path, each.name))
        assert not options.keys() & found, f"{job.__name__} declares {options.keys() & found} twice"
        options |= found
    return options

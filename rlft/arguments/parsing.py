"""From flat options to a checked job, and back."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeVar, get_origin

from rlft.arguments.fields import REQUIRED, Arguments, Option, inner_groups, options_of
from rlft.arguments.swift import OLD_NAMES, current_value, sort_flags
from rlft.arguments.values import describe_condition, did_you_mean, read_value
from rlft.console import notice
from rlft.errors import UserError

Job = TypeVar("Job", bound=Arguments)


class History(NamedTuple):
    """What earlier runs add to a job. By default it is nothing; `rlft.checkpoints.jobs` reads it from checkpoints."""

    # The options as they were written, with any that are taken from a checkpoint.
    recovered: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda job_type, written: written
    # The resolved job, with its problems and notices as the continuation of a run.
    resumed: Callable[[Any], tuple[Any, Iterable[str], Iterable[str]]] = lambda job: (job.resolved(), (), ())


def parse(
    job_type: type[Job],
    *layers: Mapping[str, Any],
    notify: Callable[[str], None] = notice,
    history: History = History(),
) -> Job:
    """Build a job from flat options, of which later layers win. Raises one UserError that lists every mistake."""
    options = options_of(job_type)
    written, undeclared, mistakes = _by_name(options, layers)
    written = history.recovered(job_type, job_type.defaults(written) | written)
    idle, misplaced, undeclared = job_type.foreign(undeclared)
    notices, refusals, unknown = sort_flags(undeclared)
    notices, refusals = idle + notices, misplaced + refusals

    values = {}
    for name, option in options.items():
        try:
            if name in written:
                values[name] = read_value(option, current_value(name, written[name]))
            if option.default is REQUIRED and values.get(name) in (None, "", ()):
                raise ValueError(f"--{name} is required. {option.spec.help}")
        except ValueError as error:
            mistakes[name] = str(error)

    typos = [f"There is no option --{name}.{did_you_mean(name, _names(options), '--')}" for name in unknown]
    (notices if values.get("ignore_args_error") else refusals).extend(typos)

    # A bad value is replaced by its default so that the other checks can run; what they say about it is left out.
    built = _build(job_type, {name: values.get(name, _stand_in(option)) for name, option in options.items()})
    job, resume_problems, resume_notices = history.resumed(built)
    conflicts = [*(problem for group in _groups(job) for problem in group.problems()), *resume_problems]
    conflicts = [problem for problem in conflicts if mistakes.keys().isdisjoint(re.findall(r"--(\w+)", problem))]
    refuse([*refusals, *mistakes.values(), *conflicts])

    notices += [
        f"--{name} has no effect here: it needs {describe_condition(options[name])}."
        for name, value in values.items()
        if value not in (None, ()) and not _has_effect(options[name], job)
    ]
    for line in [*notices, *(line for group in _groups(job) for line in group.notices()), *resume_notices]:
        notify(line)
    return job


def refuse(problems: list[str]) -> None:
    """Raise one UserError for all of these problems, if there are any."""
    if len(problems) > 1:
        raise UserError("\n  - ".join([f"{len(problems)} problems with the options:", *problems]))
    if problems:
        raise UserError(problems[0])


def to_dict(job: Arguments) -> dict[str, Any]:
    """The resolved options as JSON values, which parse back to the same job. Secrets are left out.

    So is an option that has no effect in this job and is at its default.
    """
    return {
        name: _plain(value_of(job, name))
        for name, option in options_of(type(job)).items()
        if not option.spec.secret and (_has_effect(option, job) or value_of(job, name) != option.default)
    }


def value_of(job: Arguments, name: str) -> Any:
    return reduce(getattr, (*options_of(type(job))[name].path, name), job)


def _names(options: Mapping[str, Option]) -> dict[str, str]:
    """Each accepted name, with the option that it sets."""
    names = {alias: name for name, option in options.items() for alias in (*option.spec.aliases, name)}
    return {old: name for old, name in OLD_NAMES.items() if name in options} | names


def _by_name(
    options: Mapping[str, Option], layers: tuple[Mapping[str, Any], ...]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """What was written for each option, what was written for none, and the mistakes so far."""
    names = _names(options)
    written: dict[str, Any] = {}
    unknown, mistakes = {}, {}
    for layer in layers:
        keys: dict[str, str] = {}
        for key, value in layer.items():
            spelled = key.replace("-", "_")
            if (name := names.get(spelled)) is None:
                unknown[spelled] = value
                continue
            if name in keys and written[name] != value:
                mistakes[name] = f"--{keys[name]} and --{key} are the same option, with different values. Keep one."
            keys[name], written[name] = key, value
    return written, unknown, mistakes


def _stand_in(option: Option) -> Any:
    if option.default is not REQUIRED:
        return option.default
    return () if get_origin(option.type) is tuple else ""


def _build(group_type: type[Job], values: Mapping[str, Any]) -> Job:
    own = {name: values[name] for name, option in options_of(group_type).items() if not option.path}
    inner = {name: _build(kind, values).resolved() for name, kind in inner_groups(group_type).items()}
    return group_type(**own, **inner)


def _groups(group: Arguments) -> Iterator[Arguments]:
    for name in inner_groups(type(group)):
        yield from _groups(getattr(group, name))
    yield group


def _has_effect(option: Option, job: Arguments) -> bool:
    # A group that several jobs share may depend on an option that only some of them have.
    known = options_of(type(job)).keys() - job.undecided()
    return all(value_of(job, name) in values for name, values in option.condition.items() if name in known)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}.{named.__qualname__}"
    return value

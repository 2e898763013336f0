"""Turn what a user wrote, as a flag, in a recipe or in Python, into a value of an option's type."""

import difflib
import json
import operator
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from numbers import Real
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from rlft.arguments.fields import Option, Spec

TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
NOTHING = ("none", "null")
LARGEST_INTEGER = 2**63 - 1
NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON mapping"}
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
METHODS = {
    **{name: f"--rlhf_type {name}" for name in ("grpo", "gkd", "dpo", "kto")},
    **{name: f"--rlhf_type grpo --loss_type {name}" for name in ("dapo", "dr_grpo", "cispo", "sapo", "bnpo")},
    **{name: f"--rlhf_type grpo --advantage_estimator {name}" for name in ("rloo", "reinforce_plus_plus")},
    "gspo": "--rlhf_type grpo --importance_sampling_level sequence",
    "gdpo": "--rlhf_type grpo --scale_rewards gdpo",
    "qlora": "--tuner_type lora --quant_method bnb",
    "sft": "the command `rlft sft`",
}


class Verbatim(str):
    """Text that is never taken for a file's name."""


def read_value(option: Option, written: Any) -> Any:
    """The option's value, or a ValueError whose message names the option."""
    flag, spec = f"--{option.name}", option.spec
    try:
        value = convert(written, option.type)
    except ValueError:
        raise ValueError(_mismatch(option, written)) from None
    for number in value if isinstance(value, tuple) else (value,):
        if isinstance(number, Real) and not all(BOUNDS[key](number, limit) for key, limit in _bounds(spec)):
            raise ValueError(f"{flag} must be {describe_range(spec)}, not {number}.")
    if spec.single and len(value) > 1:
        raise ValueError(f"{flag} takes one adapter, not {len(value)}. Merge the others with `rlft export` first.")
    if spec.folder and value and (folder := Path(value).expanduser()).is_dir():
        return str(folder.resolve())
    if spec.file and value and not isinstance(written, Verbatim) and names_a_file(value):
        try:
            return Path(value).expanduser().read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{flag} {value}: cannot read it as a UTF-8 text file ({error}).") from None
    return value


def names_a_file(value: str) -> bool:
    # A sentence may end in ".txt" too, so a value with spaces is a path only if it exists.
    looks_like_one = len(value) < 256 and value.lower().endswith((".txt", ".md"))
    return looks_like_one and (len(value.split()) == 1 or Path(value).expanduser().exists())


def convert(written: Any, kind: Any) -> Any:
    """The first reading of a value that fits the type, or a ValueError. One value also stands for a list of one."""
    if get_origin(kind) is tuple:
        items = () if written is None else written if isinstance(written, list | tuple) else (written,)
        return tuple(convert(item, get_args(kind)[0]) for item in items)
    for reading in _readings(written):
        if isinstance(reading, bool) and bool not in (kind, *get_args(kind)):
            break  # a flag without a value is True, which must not pass for 1
        with suppress(ValueError):
            if not isinstance(value := _validator(kind)(reading), int) or abs(value) <= LARGEST_INTEGER:
                return value
    raise ValueError


def _readings(written: Any) -> Iterator[Any]:
    yield os.fspath(written) if isinstance(written, os.PathLike) else written
    if isinstance(written, str):
        yield (word := written.strip().lower())  # so `None` is the choice `none`, where there is one
        with suppress(ValueError, RecursionError):
            yield None if word in NOTHING else json.loads(written)  # a mapping, or a whole number such as 1e4


@cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter  # slow to import, and only needed once there is a value

    return TypeAdapter(kind, config={"coerce_numbers_to_str": True, "allow_inf_nan": False}).validate_python


def _mismatch(option: Option, written: Any) -> str:
    wanted = f"--{option.name} takes {describe_type(option.type)}"
    if written is None or written is True:
        return f"{wanted}, but has no value."
    if option.spec.secret:
        return f"{wanted}."
    choices = [str(choice) for choice in choices_of(option.type)]
    words = written if isinstance(written, list | tuple) else [written]
    hint = "".join(hint_for_choice(word, choices) for word in words if isinstance(word, str) and word not in choices)
    if len(words) > 1 and str in (option.type, *get_args(option.type)) and get_origin(option.type) is not tuple:
        hint = " Put quotes around text that has spaces."
    shown = reprlib.Repr()
    shown.maxstring = 80
    return f"{wanted}, not {shown.repr(written)}.{hint}"


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence with the nearest known name, to append to a message, or nothing if none is near."""
    word = word[:100].lower()
    if len(word) <= 4:  # two acronyms that differ in a letter name different things
        known = [name for name in known if not Counter(word) - Counter(name) or name in word]
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def hint_for_choice(word: str, choices: Iterable[str]) -> str:
    """A method's name under the wrong option is no typo."""
    if (method := word.lower()) in METHODS and method not in choices:
        return f" For {method}, give {METHODS[method]}."
    return did_you_mean(word, choices)


def not_a_choice(name: str, value: str, choices: Collection[str]) -> str:
    return f"--{name} takes {join_words(list(choices), 'or')}, not {value!r}.{hint_for_choice(value, choices)}"


def choices_of(kind: Any) -> tuple[Any, ...]:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(choice for part in get_args(kind) for choice in choices_of(part))


def describe_type(kind: Any) -> str:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(filter(None, map(describe_type, parts)))
    if origin is Literal:
        return join_words([spell(choice) for choice in parts], "or")
    if origin is tuple:
        item = describe_type(parts[0])
        return "a list" if item in ("", NAMES[str]) else f"a list, each {item}"
    return NAMES.get(origin, "")


def _bounds(spec: Spec) -> list[tuple[str, float]]:
    return [(key, getattr(spec, key)) for key in BOUNDS if getattr(spec, key) is not None]


def describe_range(spec: Spec) -> str:
    return " and ".join(f"{key.replace('_', ' ')} {limit}" for key, limit in _bounds(spec))


def describe_condition(option: Option) -> str:
    return " and ".join(
        f"no --{name}" if tuple(values) == (None,) else f"--{name} {join_words(list(map(spell, values)), 'or')}"
        for name, values in option.condition.items()
    )


def spell(value: Any) -> str:
    """A value as it is typed after a flag."""
    if isinstance(value, tuple):
        return " ".join(map(spell, value))
    return value if isinstance(value, str) else json.dumps(value)


def join_words(words: list[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)

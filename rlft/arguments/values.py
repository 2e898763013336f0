"""Turn what a user wrote, as a flag, in a recipe or in Python, into a value of an option's type."""

import collections.abc
import difflib
import json
import math
import operator
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from types import NoneType, UnionType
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


def read_value(option: Option, written: Any) -> Any:
    """The option's value, or a ValueError whose message names the option."""
    try:
        value = convert(written, option.type)
    except ValueError:
        raise ValueError(_mismatch(option, written)) from None
    for number in value if isinstance(value, tuple) else (value,):
        if isinstance(number, Real) and not all(BOUNDS[key](number, limit) for key, limit in _bounds(option.spec)):
            raise ValueError(f"--{option.name} must be {describe_range(option.spec)}, not {number}.")
    return value


def convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return _first_fit(value, parts)
    if origin is Literal:
        return _choice(value, parts)
    if origin is tuple:
        items = () if value is None else value if isinstance(value, list | tuple) else (value,)
        return tuple(convert(item, parts[0]) for item in items)
    if origin in (dict, collections.abc.Mapping):
        mapping = json.loads(value) if isinstance(value, str) else value
        if isinstance(mapping, Mapping):
            return {key: convert(item, parts[1] if parts else Any) for key, item in mapping.items()}
    elif origin is bool:
        if str(value).strip().lower() in TRUTH:
            return TRUTH[str(value).strip().lower()]
    elif origin in (int, float):
        return _number(value, origin)
    elif origin is str:
        if isinstance(value, str | os.PathLike | Real) and not isinstance(value, bool):
            return str(value)
    elif origin is Any or isinstance(value, origin):
        return value
    raise ValueError


def _first_fit(value: Any, kinds: tuple[Any, ...]) -> Any:
    if value is None and NoneType in kinds:
        return None
    for kind in kinds:
        with suppress(ValueError):
            return convert(value, kind)
    if NoneType in kinds and str(value).lower() in NOTHING:
        return None
    raise ValueError


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        with suppress(ValueError):
            # In any case, or `None` would mean the default where `none` is a choice.
            if str(convert(value, type(choice))).lower() == str(choice).lower():
                return choice
    raise ValueError


def _number(value: Any, kind: type) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise ValueError
    if not math.isfinite(number := float(str(value))):
        raise ValueError
    if kind is float:
        return number
    exact = Decimal(str(value))  # `1e4` is a whole number too, and a seed may have more digits than a float
    if abs(exact) > LARGEST_INTEGER or exact != int(exact):
        raise ValueError
    return int(exact)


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
    return NAMES.get(dict if origin is collections.abc.Mapping else origin, "")


def _bounds(spec: Spec) -> list[tuple[str, float]]:
    return [(key, getattr(spec, key)) for key in BOUNDS if getattr(spec, key) is not None]


def describe_range(spec: Spec) -> str:
    return " and ".join(f"{key.replace('_', ' ')} {limit}" for key, limit in _bounds(spec))


def describe_condition(spec: Spec) -> str:
    return " and ".join(
        f"no --{name}" if tuple(values) == (None,) else f"--{name} {join_words(list(map(spell, values)), 'or')}"
        for name, values in spec.only_if.items()
    )


def spell(value: Any) -> str:
    """A value as it is typed after a flag."""
    if isinstance(value, tuple):
        return " ".join(map(spell, value))
    return value if isinstance(value, str) else json.dumps(value)


def join_words(words: list[str], conjunction: str) -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)

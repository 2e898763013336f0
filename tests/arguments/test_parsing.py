"""The generic parser, on a small job that has an option of each kind."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.arguments.fields import REQUIRED, Arguments, option
from rlft.arguments.parsing import parse, to_dict, value_of
from rlft.errors import UserError


class Inner(Arguments):
    """Inner"""

    count: int = option(1, "A count.", at_least=1, aliases=("old_count",))
    limit: int = option(10, "The largest count.")
    rate: float | None = option(None, "A rate.", above=0, at_most=1)
    fast: bool = option(False, "A switch.")
    level: Literal[0, 1, 2] = option(0, "A level.", only_if={"mode": ("steps",)})

    def problems(self):
        if self.count > self.limit:
            yield "--count is above --limit."


class Job(Arguments):
    """Job"""

    name: str = option(REQUIRED, "A name.")
    mode: Literal["no", "none", "steps"] | None = option("steps", "A mode.")
    weights: tuple[float, ...] = option((), "Weights.", at_least=0)
    functions: tuple[str | Callable, ...] = option((), "Functions.")
    extra: dict | None = option(None, "A mapping.")
    key: str | None = option(None, "A key.", secret=True)
    inner: Inner


def error_of(**options):
    with pytest.raises(UserError) as error:
        parse(Job, {"name": "x"} | options)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("count", "3", 3),
        ("limit", "1e4", 10_000),
        ("limit", 8.0, 8),
        ("limit", "010", 10),
        ("limit", str(2**63 - 1), 2**63 - 1),
        ("rate", "1e-6", 1e-6),
        ("rate", 1, 1.0),
        ("rate", "None", None),
        ("fast", "True", True),
        ("fast", "no", False),
        ("level", "2", 2),
        ("mode", "no", "no"),
        ("mode", "none", "none"),
        ("mode", "null", None),
        ("name", "007", "007"),
        ("name", "caf\udce9", "caf\udce9"),  # a file's name that is not UTF-8
        ("limit", np.int64(3), 3),
        ("rate", np.float32(0.5), 0.5),
        ("name", Path("a/b"), "a/b"),
        ("weights", "0.5", (0.5,)),
        ("weights", ["1", 2], (1.0, 2.0)),
        ("functions", [len, "format"], (len, "format")),
        ("functions", len, (len,)),
        ("extra", '{"a": false}', {"a": False}),
    ],
)
def test_values_take_the_declared_type(name, written, value):
    assert repr(value_of(parse(Job, {"name": "x", name: written}), name)) == repr(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(count="2.5"), "--count takes a whole number, not '2.5'."),
        (dict(count="1e300"), "--count takes a whole number"),
        (dict(count=True), "--count takes a whole number, but has no value."),
        (dict(count="true"), "--count takes a whole number, not 'true'."),
        (dict(count=str(2**63)), "--count takes a whole number"),
        (dict(level=True), "--level takes 0, 1 or 2, but has no value."),
        (dict(count=0), "--count must be at least 1, not 0."),
        (dict(rate="nan"), "--rate takes a number"),
        (dict(rate="0,5"), "--rate takes a number"),
        (dict(rate=2), "--rate must be above 0 and at most 1, not 2.0."),
        (dict(weights=[1, -1]), "--weights must be at least 0, not -1.0."),
        (dict(fast="maybe"), "--fast takes true or false"),
        (dict(mode="step"), "Did you mean steps?"),
        (dict(extra="{a: 1}"), "--extra takes a JSON mapping"),
        (dict(extra="[1]"), "--extra takes a JSON mapping"),
        (dict(name=["two", "words"]), "Put quotes around"),
        (dict(name=""), "--name is required."),
        (dict(wieghts=1), "There is no option --wieghts. Did you mean --weights?"),
        (dict(count=2, old_count=3), "--count and --old_count are the same option"),
        (dict(count=11), "--count is above --limit."),
    ],
)
def test_a_mistake_is_explained(options, message):
    assert message in error_of(**options)


def test_all_mistakes_come_together():
    message = error_of(name="", fsat=1, rate=7, count=11)
    assert message.startswith("4 problems")
    assert all(flag in message for flag in ("--name", "--fsat", "--rate", "--limit"))


def test_a_bad_value_causes_no_second_complaint():
    assert error_of(count=11, limit="twenty") == "--limit takes a whole number, not 'twenty'."


def test_later_layers_win_under_any_name():
    assert parse(Job, {"name": "x", "count": 2}, {"old-count": 3}).inner.count == 3


def test_an_option_without_effect_gets_one_notice(capsys, monkeypatch):
    parse(Job, {"name": "x", "level": 1})
    parse(Job, {"name": "x", "mode": "no"})
    assert capsys.readouterr().err == ""
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        parse(Job, {"name": "x", "mode": "no", "level": 1})
    assert capsys.readouterr().err == "Note: --level has no effect here: it needs --mode steps.\n"


def test_secrets_stay_out_of_errors_and_dicts():
    assert "hunter" not in error_of(key=["hunter", "2"])
    assert "hunter" not in str(to_dict(parse(Job, {"name": "x", "key": "hunter"})))


@given(
    st.fixed_dictionaries(
        {"name": st.text(min_size=1)},
        optional={
            "mode": st.sampled_from(["no", "none", "steps", None]),
            "level": st.integers(0, 2),
            "rate": st.floats(0, 1, exclude_min=True),
            "weights": st.lists(st.floats(0, 1e9)),
            "extra": st.dictionaries(st.text(), st.booleans()),
        },
    )
)
def test_a_job_survives_json(options):
    job = parse(Job, options)
    assert parse(Job, json.loads(json.dumps(to_dict(job)))) == job


@given(st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3))
def test_any_value_is_taken_or_refused_by_name(value):
    for name in ("name", "mode", "weights", "functions", "extra", "count", "rate", "fast", "level"):
        try:
            parse(Job, {"name": "x", name: value})
        except UserError as error:
            assert f"--{name}" in str(error)

"""From a command line and its recipe to a job."""

import json
import os
from unittest.mock import patch

import pytest

from rlft.arguments.parsing import to_dict
from rlft.errors import UserError
from rlft_cli.app import read_job
from rlft_cli.flags import split_flags

BASE = "model: m\ndataset: rows.jsonl\nreward_funcs: [accuracy, format]\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *flags, name="recipe.yaml"):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_job("rlhf", [str(path), *flags])

    with patch.dict(os.environ):
        yield read


def test_flags_are_split_as_in_ms_swift():
    words = ["r.yaml", "--a", "1", "--top-k", "-1", "--b", "x", "y", "--c", "--d=--e", "--f", "", "--a", "2"]
    assert split_flags(words) == ("r.yaml", {"a": "2", "top_k": "-1", "b": ["x", "y"], "c": True, "d": "--e", "f": ""})
    assert split_flags(["--stop_words", "---", "-- end", "--config", "r.yaml"]) == (
        "r.yaml",
        {"stop_words": ["---", "-- end"]},
    )


@pytest.mark.parametrize("words", [["a.yaml", "b.yaml"], ["a.yaml", "--config", "b.yaml"], ["--config"], ["-m", "x"]])
def test_one_recipe_at_most(words):
    with pytest.raises(UserError, match="recipe"):
        split_flags(words)


def test_flags_win_over_the_recipe(read):
    args = read(BASE + "train_type: full\nmax_steps: 3", "--tuner_type", "lora", "--reward_funcs", "format")
    assert (args.tuner.tuner_type, args.reward.reward_funcs, args.optimization.max_steps) == ("lora", ("format",), 3)


def test_yaml_values_mean_what_they_say(read):
    args = read(
        BASE
        + """
learning_rate: 1e-6
save_strategy: no
run_name: 2025-01-02
model_revision: 1.10
seed: 010
system: 12:30
stop_words: [no, 007, =]
log_completions: off
columns: {no: solution}
chat_template_kwargs: {think: false, rate: 1e-3, date: 2025-01-02}
"""
    )
    expected = {
        "learning_rate": 1e-6,
        "save_strategy": "no",
        "run_name": "2025-01-02",
        "model_revision": "1.10",
        "seed": 10,
        "system": "12:30",
        "stop_words": ["no", "007", "="],
        "log_completions": False,
        "columns": {"no": "solution"},
        "chat_template_kwargs": {"think": False, "rate": 1e-3, "date": "2025-01-02"},
    }
    assert {name: to_dict(args)[name] for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_are_read(read, encoding):
    assert read((BASE + "system: café").replace("\n", "\r\n").encode(encoding)).data.system == "café"


def test_a_runs_args_json_is_a_recipe(read):
    args = read(BASE + "tuner_type: full\nloss_type: sapo")
    saved = json.dumps(to_dict(args) | {"versions": {"torch": "2"}}, indent="\t")
    assert read(saved, name="args.json") == args


def test_variables_count_unless_already_set(read):
    os.environ["KEPT"] = "shell"
    args = read(BASE + "ENV:\n  NPROC_PER_NODE: 4\n  KEPT: recipe\n  CUDA_VISIBLE_DEVICES: 0,1\n  FLAG: true")
    assert args.batch.world_size == 4
    assert [os.environ[name] for name in ("KEPT", "CUDA_VISIBLE_DEVICES", "FLAG")] == ["shell", "0,1", "true"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("- model", "must be a mapping"),
        (BASE + "model: other", "model is set more than once"),
        (BASE + "\tbeta: 0", r"recipe.yaml:4 is not valid YAML"),
        (BASE + "system: !!python/name:os.getcwd", "not valid YAML"),
        (BASE + "max_steps:", "--max_steps takes a whole number, but has no value"),
        (BASE + "ENV: [A]", "ENV in the recipe"),
        (BASE + "ENV: {NPROC_PER_NODE: two}", "NPROC_PER_NODE must be a whole number"),
        ((BASE + "system: café.").encode("cp1252"), "Save it as UTF-8"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
        pytest.param("".join(f"row{i}: x\n" for i in range(1001)), "over 1000 keys", id="data"),
    ],
)
def test_a_bad_recipe_is_explained(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_missing_recipe_is_named():
    with pytest.raises(UserError, match=r"Cannot read the recipe none\.yaml: No such file"):
        read_job("rlhf", ["none.yaml"])


def test_plugin_flags_that_change_nothing_are_accepted():
    notices = []
    read_job("rollout", ["--model", "m", "--external_plugins", "plugin.py"], notify=notices.append)
    flags = ["--model", "m", "--dataset", "rows.jsonl", "--reward_model", "rm", "--reward_model_plugin"]
    read_job("rlhf", [*flags, "default"], notify=notices.append)
    assert len(notices) == 1 and "Ignoring --external_plugins" in notices[0]
    with pytest.raises(UserError, match="does not support --reward_model_plugin"):
        read_job("rlhf", [*flags, "genrm"])


def test_a_runs_args_json_names_no_file_to_read(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("private")
    options = {"model": "m", "dataset": "d", "reward_funcs": "format", "system": str(notes)}
    for name, system in ("args.json", str(notes)), ("recipe.json", "private"):
        (tmp_path / name).write_text(json.dumps(options))
        assert read_job("rlhf", [str(tmp_path / name)]).data.system == system

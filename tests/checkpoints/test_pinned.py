"""Runs that earlier versions wrote: all but format-2 by the version of format 1. See pinned/write.py."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import rlft
from tests.checkpoints.comparing import tensors
from tests.trainer.runs import read_log, relative_error

PINNED = Path(__file__).with_name("pinned")
SAMPLED = ["grpo-lora", "grpo-full", "gkd", "format-2"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PINNED, tmp_path / "pinned"))


def assert_repeats(name, **options):
    """AdamW's first moment is a sum of the steps' gradients, so it shows any row that was repeated or missed."""
    job = json.loads(Path(name, "args.json").read_text().replace("/pinned", str(Path.cwd())))
    del job["versions"]
    result = (rlft.sft if name.startswith("sft") else rlft.rlhf)(**job | options)
    for kind in ("exp_avg/", "master/"):
        expected = {key: value for key, value in load_file(f"{name}.safetensors").items() if key.startswith(kind)}
        assert relative_error(tensors(result.checkpoint / "state", kind), expected) < 1e-4
    ours, theirs = ([line["grad_norm"] for line in read_log(each)] for each in (result.folder, PINNED / name))
    assert ours == pytest.approx(theirs, rel=1e-4)
    if name in SAMPLED:
        assert read_log(result.folder, "completions.jsonl") == read_log(PINNED / name, "completions.jsonl")


@pytest.mark.parametrize("name", [*SAMPLED, "sft-lora", "sft-full", "dpo"])
def test_a_pinned_checkpoint_ends_as_its_own_run_did(name):
    manifest = json.loads(Path(name, "checkpoint-3", "checkpoint.json").read_text())
    assert manifest["format_version"] == (2 if name == "format-2" else 1)
    assert_repeats(name, resume_from_checkpoint=f"{name}/checkpoint-3")


@pytest.mark.parametrize("name", SAMPLED)
def test_the_same_options_and_seed_give_the_pinned_samples_and_gradients(name):
    assert_repeats(name, output_dir="again")

"""The command as a shell sees it: help, exit statuses and the launch under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pytest

import rlft
from rlft.arguments.fields import options_of
from rlft.errors import UserError
from rlft_cli import reference
from rlft_cli.app import main
from rlft_cli.jobs import JOBS
from rlft_cli.launch import torchrun_flags
from tests.trainer.runs import read_log, write_prompts

ROOT = Path(__file__).parents[2]
HEAVY = {"torch", "transformers", "trl", "peft", "datasets", "liger_kernel", "numpy"}
REWARDS = """
def length(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]

def broken(completions, **_):
    raise KeyError("\\x1b[2Jboom")
"""


def rlft_command(*words, python=(), **variables):
    command = [sys.executable, *python, "-m", "rlft_cli", *map(str, words)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


@pytest.fixture
def training(model_dir, tmp_path):
    (rewards := tmp_path / "rewards.py").write_text(REWARDS)

    def words(reward="length"):
        return [
            *("rlhf", "--model", model_dir, "--dataset", write_prompts(tmp_path)),
            *("--reward_funcs", f"{rewards}:{reward}", "--reward_workers", "0", "--report_to", "none"),
            *("--max_steps", "1", "--max_completion_length", "4", "--num_generations", "4"),
            *("--output_dir", str(tmp_path / "run"), "--add_version", "false"),
        ]

    return words


@pytest.mark.parametrize("name", JOBS)
def test_help_lists_every_option(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--model", "x", "--help"])
    words = capsys.readouterr().out.split()
    assert all(f"--{option}" in words for option in options_of(resolve_name(JOBS[name].arguments)))


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["rlhf", "--help"], 0),
        (["sft", "--help"], 0),
        (["rlhf", "--rlhf_type", "dpo", "--model", "x", "--top_k", "1"], 2),
        (["rlhf", "--model", "x", "--betta", "1"], 2),
        (["deploy", "--port", "x"], 2),
        (["report", "nowhere"], 2),
    ],
)
def test_help_and_mistakes_import_nothing_heavy(words, status):
    done = rlft_command(*words, python=("-X", "importtime"))
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rlft.errors" in imported
    assert not imported & HEAVY


def test_a_failed_run_exits_with_1_and_plain_text(training, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(training("broken"))
    message = capsys.readouterr().err
    assert "boom" in message
    assert "\x1b" not in message


def test_nproc_per_node_trains_on_two_ranks(training, tmp_path):
    done = rlft_command(*training(), "--dataloader_num_workers", 4, NPROC_PER_NODE="2", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("--dataloader_num_workers") == 1
    assert json.loads((tmp_path / "run" / "args.json").read_text())["per_device_train_batch_size"] == 2
    assert len(read_log(tmp_path / "run", "completions.jsonl")) == 4


def test_a_ranks_mistake_keeps_its_exit_status(training):
    done = rlft_command(*training("missing"), NPROC_PER_NODE="2")
    assert done.returncode == 2
    assert "defines no 'missing'" in done.stderr
    assert "Traceback" not in done.stderr


def test_several_nodes_need_an_address_and_a_rank():
    with patch.dict(os.environ, NNODES="2", NPROC_PER_NODE="4", NODE_RANK="1"):
        with pytest.raises(UserError, match="MASTER_ADDR"):
            torchrun_flags()
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        expected = "--nproc-per-node=4 --nnodes=2 --node-rank=1 --master-addr=127.0.0.1 --master-port=29500"
        assert torchrun_flags() == expected.split()
        os.environ["NODE_RANK"] = "2"
        with pytest.raises(UserError, match="from 0 to 1"):
            torchrun_flags()


def test_python_does_not_train_a_share_of_the_batch_alone(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    with pytest.raises(UserError, match="torchrun"):
        rlft.rlhf(model="m", dataset="d", reward_funcs=[len])


def test_the_options_page_is_current():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    assert page == reference.page() + "\n", "Run: python -m rlft_cli.reference > docs/options.md"

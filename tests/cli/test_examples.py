"""Every recipe in examples/ is sound, and those that need no engine or GPU train for a step."""

import json
import os
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest

import rlft
from rlft.rewards import orms
from rlft_cli.app import read_job
from rlft_cli.recipe import read_recipe
from tests.trainer.runs import checksum, read_log

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path.stem for path in (ROOT / "examples").glob("*.yaml"))
TRAINED_HERE = ["gsm8k", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "lora_24gb", "custom_reward"]


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)
    with patch.dict(os.environ):
        yield


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_no_mistake_and_no_idle_option(name):
    notices = []
    read_job("rlhf", [f"examples/{name}.yaml"], notify=notices.append)
    assert notices == []


@pytest.mark.parametrize("name", TRAINED_HERE)
def test_a_recipe_trains_for_a_step(name, model_dir, tmp_path):
    options, _ = read_recipe(f"examples/{name}.yaml")
    rewards = options["reward_funcs"] if isinstance(options["reward_funcs"], list) else [options["reward_funcs"]]
    if "gsm8k" in options["dataset"]:
        rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(8)]
        (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        options |= {"dataset": data, "val_dataset": f"{data}#2"}
    options |= {
        "model": model_dir,
        # A random model is never right, so it needs one more reward to have a gradient, and a way to stop in time.
        "reward_funcs": [*rewards, checksum],
        "stop_words": list("abcdefghijklmnopqrstuvwxyz"),
        "reward_workers": 0,
        "per_device_train_batch_size": 8,
        "max_completion_length": 8,
        "num_generations_eval": 1,
        "max_steps": 1,
        "report_to": "none",
        "output_dir": tmp_path,
    }
    result = rlft.rlhf(**options)
    (step,) = (line for line in read_log(result.folder) if "grad_norm" in line)
    assert step["grad_norm"] > 0
    assert all(step[f"rewards/{reward}/mean"] is not None for reward in rewards)
    assert [evaluation.step for evaluation in result.evaluations] == [0, 1]
    assert list(result.checkpoint.glob("*.safetensors"))


def test_the_custom_reward_gives_partial_credit():
    with patch.dict(orms):
        reward = runpy.run_path("examples/custom_reward.py")["IsoDate"]()
    replies = [" 1999-03-07\n", "It is 1999-03-07.", "1999-07-03", "March"]
    assert reward(replies, iso=["1999-03-07"] * 4) == [1, 0.75, 0.5, 0]

import re
import shutil

import pytest

import rlft
from rlft.errors import RunError
from tests.tiny import make_model


@pytest.fixture
def options(model_dir, tmp_path):
    """The model's folder has no weights."""
    model = shutil.copytree(model_dir, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = ["question,answer", "Who\x1b[2J?,007", *(f"Q{i},{i}" for i in range(7)), "x" * 600 + ",1"]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    return dict(model=str(model), dataset=str(tmp_path / "rows.csv"), output_dir=str(tmp_path / "run"), dry_run=True)


@pytest.mark.parametrize("tuner_type", ["lora", "full"])
def test_a_dry_run_shows_the_job_without_weights_or_output(options, tmp_path, capsys, tuner_type):
    rlft.rlhf(**options, reward_funcs=["accuracy", "format"], per_device_train_batch_size=16, tuner_type=tuner_type)
    shown = capsys.readouterr().out
    assert "<s>user: Who\\x1b[2J?</s>assistant: " in shown and "\x1b" not in shown
    assert "Gold answer: '007'" in shown and "8 prompts to train on, 0 held out, 1 dropped" in shown
    for reply, scores in [("the gold answer", "1 +0"), ("the same in tags", "1 +1"), ("a wrong reply", "0 +0")]:
        assert re.search(rf"rows.csv:2 +{reply} +{scores}\n", shown)
    assert re.search(r"rows.csv:2 +the same in a box +1 +0\n", shown)
    assert "2 prompt(s) x 8 = 16 completions" in shown and "12 steps, which is 3 epoch(s)" in shown
    weights = f"{make_model().num_parameters():,}"
    assert f"{weights} weights in" in shown and (f"optimizer for {weights}" in shown) == (tuner_type == "full")
    assert not (tmp_path / "run").exists()


def test_the_memory_estimate_follows_the_layout(options, capsys, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    for preset, expected in (("zero3", "a rank's slice of gradients"), ("zero3_offload", "of host memory")):
        rlft.rlhf(**options, reward_funcs=["format"], tuner_type="full", deepspeed=preset)
        assert expected in capsys.readouterr().out


def test_a_dry_run_finds_a_reward_that_fails_on_real_rows(options):
    with pytest.raises(RunError, match=r"rows.csv:2, the reward <lambda> raised TypeError"):
        rlft.rlhf(**options, reward_funcs=[lambda completions, answer: [a + 1 for a in answer]])

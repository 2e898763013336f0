import json
import re
import shutil

import pytest
from transformers import AutoConfig

import rlft
from rlft.errors import RunError, UserError
from tests.tiny import TEMPLATE, VOCAB, make_model, make_tokenizer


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


def write_rows(tmp_path, *answers):
    (tmp_path / "golds.jsonl").write_text("".join(json.dumps({"question": "Q", "answer": a}) + "\n" for a in answers))
    return dict(dataset=str(tmp_path / "golds.jsonl"))


def test_gold_answers_of_every_kind_score_against_themselves(options, tmp_path, capsys):
    make_tokenizer(TEMPLATE + "<think>\n").save_pretrained(options["model"])

    def digits_only(completions, answer):
        return [float(gold.isdigit() and text.endswith(gold)) for text, gold in zip(completions, answer, strict=True)]

    rows = write_rows(tmp_path, "red", "4", "B", "3 kg")
    rlft.rlhf(**options | rows, reward_funcs=["accuracy", "format", digits_only])
    shown = capsys.readouterr().out
    assert len(re.findall(r"the (gold answer|same in a box) +1 +0 ", shown)) == 8
    assert len(re.findall(r"the same in tags +1 +1 ", shown)) == 4
    assert "1  text, such as 'red'" in shown and "1  quantity, such as '3 kg'" in shown
    assert "digits_only paid no form of the gold answer more than a wrong reply on golds.jsonl:1, golds" in shown


@pytest.mark.parametrize("gold", ["<think>It is 4", "\\boxed{" + "word " * 1000 + "}"], ids=["unfinished", "long"])
def test_a_gold_answer_that_cannot_be_paid_fails_the_dry_run(options, tmp_path, gold):
    with pytest.raises(UserError, match=r"would not pay the gold answer of 1 row.*golds.jsonl:2"):
        rlft.rlhf(**options | write_rows(tmp_path, "1", gold, *"2345678"), reward_funcs=["accuracy"])


def test_an_unsupported_model_gets_a_clear_error(options):
    AutoConfig.for_model("t5", vocab_size=VOCAB).save_pretrained(options["model"])
    with pytest.raises(UserError, match=r"a t5 model, as a causal language model"):
        rlft.rlhf(**options, reward_funcs=["format"], max_length=512)


def test_a_dry_run_with_turns_gives_rewards_trajectories(options, tmp_path):
    seen = []

    def turns(completions, request_id, trajectory_inputs):
        seen.extend(trajectory_inputs[each][-1]["messages"][-1]["content"] for each in request_id)
        return [0.0] * len(completions)

    (tmp_path / "plugin.py").write_text(
        "from swift.plugin import MultiTurnScheduler, multi_turns\n"
        "class Again(MultiTurnScheduler):\n"
        "    def step(self, infer_request, response_choice, current_turn):\n"
        "        return {'infer_request': infer_request}\n"
        "multi_turns['again'] = Again\n"
    )
    plugin = dict(external_plugins=[str(tmp_path / "plugin.py")], multi_turn_scheduler="again", max_turns=2)
    rlft.rlhf(**options, **plugin, reward_funcs=[turns])
    assert seen[0] == "007"

"""The stages train for real, and their results feed the other commands."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlft
from rlft.errors import UserError
from rlft.rewards.model import RewardModel
from rlft_cli.app import main, read_job
from tests.stages.jobs import LINEAR, ROWS, losses, write
from tests.tiny import make_tokenizer, save_model
from tests.trainer.runs import read_log, relative_error, save_adapter

ROOT = Path(__file__).parents[2]


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def update(checkpoint, model_dir):
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model_dir, checkpoint))
    return {name: after[name] - before[name] for name in before}


def logprobs(folder, column):
    """Each reply's tokens and end, scored by plain transformers."""
    model, tokenizer, scores = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(), []
    for row in ROWS:
        prompt, reply = map(tokenizer.encode, (f"<s>user: {row['query']}</s>assistant: ", row[column] + "</s>"))
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].detach()
        scores.append(-F.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return scores


def gain(folder, model_dir, column):
    return torch.stack(
        [(a - b).sum() for a, b in zip(*(logprobs(f, column) for f in (folder, model_dir)), strict=True)]
    )


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "rm"])
def test_a_recipe_learns_and_leaves_a_run_folder(method, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name, recipe, run = "sft" if method == "sft" else "rlhf", f"examples/stages/{method}.yaml", tmp_path / "run"
    notices = []
    read_job(name, [recipe], notify=notices.append)
    assert notices == []
    words = [name, recipe, "--model", model_dir, "--output_dir", run, "--add_version", "false", "--max_steps", 6]
    words += ["--save_steps", 2, "--save_total_limit", 2, "--learning_rate", 1e-3]
    assert command(*words) == 0

    log = read_log(run)
    held_out = {line["step"]: line["eval_loss"] for line in log if "eval_loss" in line}
    assert list(held_out) == [0, 2, 4, 6]
    assert held_out[6] < held_out[0]
    assert [line["step"] for line in log if "grad_norm" in line] == [1, 5, 6]
    assert len(list(run.glob("checkpoint-*"))) == 2
    assert (run / "last").readlink().name == "checkpoint-6"
    assert (run / "best").readlink().name == f"checkpoint-{min([2, 4, 6], key=held_out.get)}"
    assert {file.suffix for file in (run / "last").rglob("*.*")} <= {".json", ".safetensors", ".jinja", ".md"}
    assert AutoTokenizer.from_pretrained(run / "last").chat_template
    assert read_job(name, [str(run / "last" / "args.json")]) == read_job(name, list(map(str, words[1:])))
    assert command("report", run) == 0
    assert "eval_loss" in (run / "report.html").read_text()
    assert command(*words) == 2
    assert read_log(run) == log


def test_sft_takes_the_mean_over_a_steps_reply_tokens_however_it_is_split(train, model_dir):
    whole = train("sft", **LINEAR)
    assert losses(whole) == pytest.approx([-torch.cat(logprobs(model_dir, "response")).mean().item()], rel=1e-5)
    split = train("sft", **LINEAR, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert relative_error(update(split.checkpoint, model_dir), update(whole.checkpoint, model_dir)) < 1e-3


def test_epochs_keep_their_short_last_batch_and_a_constant_rate_warms_up(train):
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": -1, "num_train_epochs": 2}
    result = train("sft", **sizes, save_strategy="epoch", learning_rate=1e-3, warmup_ratio=0.5)
    assert [line["learning_rate"] for line in read_log(result.folder)] == pytest.approx([0, 5e-4, 1e-3, 1e-3])
    assert sorted(path.name for path in result.folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def other_prompts(folder):
    return write(folder / "others.jsonl", [row | {"query": "p" + row["query"]} for row in ROWS])


def test_two_ranks_make_the_update_of_one(train, options, model_dir, tmp_path):
    shared = options | LINEAR | {"val_dataset": other_prompts(tmp_path) + "#3", "per_device_train_batch_size": 4}
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(shared | {"output_dir": str(tmp_path / "two")}))
    variables = os.environ | {"NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, "-m", "rlft_cli", "sft", recipe]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    [run] = (tmp_path / "two").iterdir()
    assert [line["step"] for line in read_log(run)] == [0, 1, 1]
    assert relative_error(update(run / "last", model_dir), update(train("sft", **LINEAR).checkpoint, model_dir)) < 1e-3


def test_dpo_has_its_papers_loss_and_the_supervised_term(train, model_dir):
    result = train("dpo", max_steps=2, save_steps=1, learning_rate=1e-4, beta=0.3, rpo_alpha=0.5)
    first = result.folder / "checkpoint-1"
    margins = gain(first, model_dir, "response") - gain(first, model_dir, "rejected_response")
    expected = -F.logsigmoid(0.3 * margins).mean() - 0.5 * torch.cat(logprobs(first, "response")).mean()
    assert margins.min() > 0
    assert losses(result)[1] == pytest.approx(expected.item(), rel=1e-4)


def test_kto_has_its_papers_loss(train, model_dir):
    result = train("kto", max_steps=2, save_steps=1, learning_rate=1e-4, beta=0.3, undesirable_weight=3)
    good, baseline = torch.arange(8) % 4 > 0, read_log(result.folder)[1]["kl"]
    gains = 0.3 * (gain(result.folder / "checkpoint-1", model_dir, "response") - baseline)
    expected = torch.where(good, (-gains).sigmoid(), 3 * gains.sigmoid()).mean()
    assert losses(result)[1] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_reference_includes_an_earlier_adapter_and_there_is_no_dropout(train, tmp_path, tuner):
    model = save_model(tmp_path / "model", attention_dropout=0.5)
    result = train("dpo", model=model, tuner_type=tuner, adapters=save_adapter(model, tmp_path / "sft"), max_steps=2)
    first, second = losses(result)
    assert first == pytest.approx(math.log(2))
    assert second < first


@pytest.mark.parametrize(("tuner", "template"), [("lora", True), ("full", False)])
def test_a_reward_model_scores_in_grpo_as_it_did_in_training(train, options, tmp_path, tuner, template):
    prompting = {"system": "Be brief.", "use_chat_template": template}
    data = {"dataset": other_prompts(tmp_path), "val_dataset": options["dataset"]}
    result = train("rm", tuner_type=tuner, max_steps=3, learning_rate=1e-3, **data, **prompting)
    assert AutoModelForSequenceClassification.from_pretrained(result.checkpoint).num_labels == 1
    scorer = RewardModel(str(result.folder / "best"), "cpu", False)

    def scores(column):
        chats = [[{"role": "user", "content": r["query"]}, {"role": "assistant", "content": r[column]}] for r in ROWS]
        return torch.tensor(scorer([], chats, lambda *_: None))

    margins = scores("response") - scores("rejected_response")
    assert margins.min() > 0
    expected = -F.logsigmoid(margins - torch.arange(8) / 8).mean()
    assert result.evaluations[3]["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)

    grpo = train("grpo", reward_model=str(result.folder), max_completion_length=4)
    assert read_log(grpo.folder)[0]["grad_norm"] > 0
    assert command("export", "--model", result.folder) == 2


def test_small_updates_survive_bfloat16(train, model_dir):
    """Each step is under half the gap between bfloat16 values of 0.125 and more, and twelve of them are over it."""
    result = train("sft", torch_dtype="bfloat16", learning_rate=2e-4, weight_decay=0, max_steps=12)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(Path(folder, "model.safetensors"))[name] for folder in (model_dir, result.checkpoint))
    assert after.dtype == AutoModelForCausalLM.from_pretrained(result.checkpoint).dtype == torch.bfloat16
    assert (after != before.bfloat16())[before.abs() > 0.13].float().mean() > 0.8


def test_what_trl_cannot_train_is_refused(train, tmp_path):
    with pytest.raises(UserError, match="LoRA on the head"):
        train("dpo", tuner_type="lora", target_modules=["lm_head", "q_proj"])
    with pytest.raises(UserError, match="no classifier for lfm2"):
        train("rm", model=save_model(tmp_path / "hybrid", "lfm2"))


def test_a_dry_run_shows_what_is_trained_and_a_bad_row_leaves_no_folder(train, tmp_path, capsys):
    assert train("sft", dry_run=True) is None
    assert "labels: 'yes</s>'" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"bad\.jsonl:2"):
        train("sft", dataset=write(tmp_path / "bad.jsonl", [ROWS[0], {"query": "q"}]))
    assert not (tmp_path / "runs").exists()


def test_sft_then_grpo_then_export_then_inference(train, tmp_path):
    """SFT teaches two replies, and GRPO picks one. Only the first stage is told the model and the system prompt."""
    data = write(tmp_path / "both.jsonl", [{"query": f"q{i}", "response": x} for i in range(4) for x in ("yes", "no")])
    shared = {"dataset": data, "tuner_type": "lora", "report_to": "none", "output_dir": tmp_path / "runs"}
    sft = train("sft", **shared, system="Be brief.", learning_rate=1e-2, max_steps=30, gradient_checkpointing=False)

    def agrees(completions, **_):
        return [float(text == "yes") for text in completions]

    settings = {"per_device_train_batch_size": 32, "max_completion_length": 4, "max_steps": 8, "learning_rate": 2e-3}
    settings |= {"val_dataset": write(tmp_path / "new.jsonl", [{"query": f"q{i}"} for i in range(4, 8)])}
    grpo = rlft.rlhf(**shared, **settings, model=sft.folder, reward_funcs=[agrees], temperature=0.5)
    before, after = grpo.evaluations[0].reward, grpo.evaluations[-1].reward
    assert 0.1 < before < after - 0.2

    merged, replies = tmp_path / "merged", tmp_path / "replies.jsonl"
    assert command("export", "--adapters", grpo.folder, "--output_dir", merged) == 0
    assert command("infer", "--model", merged, "--val_dataset", data, "--result_path", replies) == 0
    seen = {(line["messages"][0]["content"], line["response"]) for line in read_log(tmp_path, replies.name)}
    assert seen == {("Be brief.", "yes")}

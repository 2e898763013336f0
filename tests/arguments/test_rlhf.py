"""The training job's defaults, batch arithmetic, version floors and ms-swift flags."""

import json
import os
from importlib import metadata
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlft.arguments.batch import BatchPlan
from rlft.arguments.offline import rlhf_job
from rlft.arguments.parsing import to_dict
from rlft.arguments.rlhf import RLHFArguments, check_loss_type
from rlft.arguments.versions import floor, version_problems
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError

BASE = {"model": "org/name", "dataset": "rows.jsonl", "reward_funcs": "accuracy"}


def job(**options):
    return parse_job(RLHFArguments, BASE, options)


def error_of(**options):
    with pytest.raises(UserError) as error:
        job(**options)
    return str(error.value)


def test_defaults_follow_other_options(capsys):
    lora, full = job(), job(train_type="full", save_steps=7, num_generations=6, gradient_accumulation_steps=4)
    assert (lora.optimization.learning_rate, full.optimization.learning_rate) == (1e-4, 1e-5)
    assert (lora.optimization.per_device_train_batch_size, full.optimization.per_device_train_batch_size) == (8, 3)
    assert (full.grpo.steps_per_generation, full.grpo.generation_batch_size) == (4, 12)
    assert (full.evaluation.eval_steps, full.evaluation.num_generations_eval) == (7, 6)
    assert lora.output.output_dir == "output/name"
    assert job(learning_rate=0).optimization.learning_rate == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "strategy", "steps"),
    [
        (dict(save_strategy="epoch"), "epoch", None),
        (dict(save_strategy="no"), None, None),
        (dict(save_strategy="no", eval_steps=500), "steps", 500),
        (dict(save_strategy="no", eval_strategy="steps"), "steps", 500),
        (dict(eval_strategy="no"), "no", None),
    ],
)
def test_evaluation_follows_saving_unless_told(options, strategy, steps):
    args = job(**options)
    assert (args.evaluation.eval_strategy, args.evaluation.eval_steps) == (strategy, steps)
    assert parse_job(RLHFArguments, to_dict(args)) == args


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "6"},
        {"NPROC_PER_NODE": "3", "NNODES": "2"},
        {"NPROC_PER_NODE": "3", "NNODES": "2", "WORLD_SIZE": "2", "RANK": "0"},  # a scheduler counts machines
        {"NPROC_PER_NODE": "3", "WORLD_SIZE": "6", "LOCAL_RANK": "0"},
    ],
)
def test_the_batch_counts_every_process(variables):
    with patch.dict(os.environ, variables):
        args = job(per_device_train_batch_size=2, gradient_accumulation_steps=2, steps_per_generation=4)
        assert args.batch == BatchPlan(6, 2, 12, 2, 24, 48, 6)


@given(
    world=st.integers(1, 8),
    group=st.integers(2, 32),
    accumulation=st.integers(1, 8),
    micro_batches=st.none() | st.integers(1, 8),
)
def test_the_default_batch_is_the_smallest_sound_one(world, group, accumulation, micro_batches):
    options = dict(num_generations=group, gradient_accumulation_steps=accumulation, steps_per_generation=micro_batches)
    with patch.dict(os.environ, WORLD_SIZE=str(world)):
        args = job(**options)
        assert args.batch.prompts_per_rollout * group == args.batch.rollout_rows
        assert parse_job(RLHFArguments, json.loads(json.dumps(to_dict(args)))) == args
        for smaller in range(1, min(args.batch.device_rows, 4)):
            advice = f"--per_device_train_batch_size {args.batch.device_rows}."
            assert error_of(per_device_train_batch_size=smaller, **options).endswith(advice)


def test_generation_batch_size_sets_the_micro_batches():
    assert job(per_device_train_batch_size=4, generation_batch_size=32).grpo.steps_per_generation == 8
    assert job(steps_per_generation=2, generation_batch_size=32).batch.device_rows == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(per_device_train_batch_size=3, generation_batch_size=16), "Use a multiple of 24."),
        (dict(generation_batch_size=4), "Use a multiple of 8."),
        (dict(per_device_train_batch_size=4, generation_batch_size=16, steps_per_generation=2), "disagrees"),
        (dict(rlhf_type="ppo"), "--rlhf_type ppo is not supported"),
        (dict(rlhf_type="gpro"), "Did you mean grpo?"),
        (dict(loss_type="dr-grpo"), "Did you mean dr_grpo?"),
        (dict(max_steps=0), "would train nothing"),
        (dict(quant_method="bnb", tuner_type="full"), "needs --tuner_type lora"),
        (dict(dataset=[]), "--dataset is required"),
        (dict(reward_funcs=[]), "needs a reward"),
        (dict(repetition_penalty="1.1"), "does not support --repetition_penalty"),
        (dict(chord_mu_peak=0.9, chord_mu_valley=0.1), "does not support --chord_mu_peak, --chord_mu_valley: "),
        (dict(optim="adafactor", ignore_args_error=True), "does not support --optim"),
    ],
)
def test_a_conflict_is_one_message(options, message):
    text = error_of(**options)
    assert message in text
    assert "\n" not in text


def test_a_plugins_objective_is_checked_after_loading(tmp_path, capsys):
    (plugin := tmp_path / "plugin.py").touch()
    args = job(loss_type="mine", external_plugins=plugin, epsilon=0.1)
    assert capsys.readouterr().err == ""
    with pytest.raises(UserError, match="not 'mine'"):
        check_loss_type(args)


@pytest.mark.parametrize("package", ["trl", "liger-kernel"])
def test_an_old_library_gets_the_pip_command(package, tmp_path, monkeypatch):
    (folder := tmp_path / f"{package.replace('-', '_')}-0.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    needed = f"{package}{floor(package)}"
    assert error_of() == f"{package} 0.1.0 is installed, but rlft needs {needed}. Run: pip install --upgrade '{needed}'"


def test_a_bare_checkout_has_the_same_floors(monkeypatch):
    installed = floor("liger-kernel")
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert floor("liger-kernel") == installed
    assert not list(version_problems("liger-kernel"))
    assert "not installed" in next(version_problems("liger-kernel", needed_by="use_liger_loss"))


def test_neutral_swift_flags_are_silent(capsys):
    flags = dict(repetition_penalty="1.0", min_p=0, use_dora=False, optim="adamw_torch_fused", modules_to_save=[])
    assert job(use_hf="True", rope_scaling="None", **flags) == job()
    assert capsys.readouterr().err == ""


def test_harmless_swift_flags_get_a_line_for_each_reason(capsys):
    assert job(dataloader_num_workers=4, dataset_num_proc=4, lora_dropout=0.05, hub_token="hunter") == job()
    workers, dropout, hub = capsys.readouterr().err.splitlines()
    assert "--dataloader_num_workers, --dataset_num_proc" in workers
    assert "dropout is always off" in dropout
    assert "--hub_token" in hub
    assert "hunter" not in hub


def test_unknown_flags_can_be_ignored(capsys):
    job(ignore_args_error="true", no_such_thing=1)
    assert "--no_such_thing" in capsys.readouterr().err


@pytest.mark.parametrize(("old", "new"), [("true", "group"), (False, "none"), ("None", "none"), (None, None)])
def test_scale_rewards_takes_its_old_values(old, new):
    assert job(scale_rewards=old).objective.scale_rewards == new


@pytest.mark.parametrize(
    ("idle", "active"),
    [
        (dict(beta=0, ref_model="org/other"), dict(beta=0.1)),
        (dict(beta=0, ref_adapters="org/adapter"), dict(beta=0.1)),
        (dict(beta=0, sync_ref_model=True), dict(beta=0.1)),
        (dict(adapters="org/adapter", lora_rank=16), dict(adapters=[])),
        (dict(eval_steps=10), dict(split_dataset_ratio=0.1)),
        (dict(num_generations_eval=1), dict(val_dataset="more.jsonl")),
        (dict(val_dataset="more.jsonl", eval_strategy="epoch", eval_steps=10), dict(eval_strategy="steps")),
        (dict(quant_method="bnb", quant_bits=8, bnb_4bit_quant_type="fp4"), dict(quant_bits=4)),
    ],
)
def test_an_option_without_effect_gets_a_notice(idle, active, capsys):
    job(**idle)
    assert capsys.readouterr().err.count("no effect") == 1
    job(**idle | active)
    assert capsys.readouterr().err == ""


def test_a_recipe_may_name_its_method_with_a_dash():
    written = {"model": "org/name", "dataset": "rows.jsonl", "rlhf-type": "dpo"}
    assert parse_job(rlhf_job(written), written).method == "dpo"

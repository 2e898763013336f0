import json
import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, get_scheduler

import rlft
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.errors import RunError, UserError
from rlft.run.schedule import OnlineSchedule
from tests.engines import edit_completions
from tests.tiny import END, EOS, save_model
from tests.trainer.runs import advantaged, checksum, options, read_log, save_adapter, take, train, trainer_for


def shorter(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_run_leaves_its_folder(model_dir, tmp_path, tuner, capsys):
    settings = dict(max_steps=4, save_steps=2, split_dataset_ratio=0.2, num_generations_eval=1, logging_steps=3)
    result = rlft.rlhf(**options(model_dir, tmp_path, tuner_type=tuner, report_to=["tensorboard"], **settings))

    log = read_log(result.folder)
    assert [line["step"] for line in log if "eval_reward" in line] == [0, 2, 4]
    steps = [line for line in log if "loss" in line]
    assert [line["step"] for line in steps] == [1, 3, 4]
    assert {"grad_norm", "reward", "rewards/checksum/mean", "kl", "learning_rate"} <= steps[0].keys()
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in steps)
    completions = read_log(result.folder, "completions.jsonl")
    assert [line["step"] for line in completions] == [step for step in (1, 2, 3, 4) for _ in range(8)]
    assert fmean(line["rewards"]["checksum"] for line in completions[:8]) == pytest.approx(steps[0]["reward"])
    assert json.loads((result.folder / "args.json").read_text())["versions"]["torch"] in torch.__version__
    assert [event.step for event in EventAccumulator(str(result.folder / "runs")).Reload().Scalars("reward")] == [
        1,
        3,
        4,
    ]

    best = max(reversed(result.evaluations[1:]), key=lambda evaluation: evaluation.reward)
    assert (result.folder / "best").resolve().name == f"checkpoint-{best.step}"
    assert (
        (result.folder / "last").resolve() == result.checkpoint.resolve() == (result.folder / "checkpoint-4").resolve()
    )
    assert str(result.checkpoint) in capsys.readouterr().out


@pytest.mark.parametrize(("tuner", "loader"), [("full", AutoModelForCausalLM), ("lora", AutoPeftModelForCausalLM)])
def test_a_checkpoint_gives_the_live_logits(tmp_path, tuner, loader):
    tied = save_model(tmp_path / "model", tie_word_embeddings=True)
    ids = torch.arange(4, 20)[None]
    with trainer_for(options(tied, tmp_path, tuner_type=tuner, sync_ref_model=True)) as trainer:
        trainer.train()
        live = trainer.backend.policies["policy"].model.cpu()(ids).logits
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(tied)(ids).logits, live, atol=1e-4)
    torch.testing.assert_close(loader.from_pretrained(tmp_path / "run" / "last")(ids).logits, live)


def test_a_run_never_overwrites_another(model_dir, tmp_path):
    folders = [rlft.rlhf(**options(model_dir, tmp_path, add_version=True)).folder for _ in range(2)]
    assert [folder.name[:3] for folder in folders] == ["v0-", "v1-"]
    with pytest.raises(UserError, match="already holds"):
        rlft.rlhf(**options(model_dir, tmp_path, output_dir=str(folders[0])))


@pytest.mark.parametrize("tuner", ["full", "lora"])
@pytest.mark.parametrize("earlier_adapter", [False, True])
def test_the_reference_is_the_starting_policy_and_dropout_is_off(tmp_path, tuner, earlier_adapter):
    model = save_model(tmp_path / "model", attention_dropout=0.1)
    adapters = [save_adapter(model, tmp_path / "adapter")] * earlier_adapter
    folder = rlft.rlhf(**options(model, tmp_path, tuner_type=tuner, adapters=adapters, max_steps=2)).folder
    first, second = read_log(folder)
    assert first["kl"] < 1e-9 and first["rollout/logprob_gap"] < 1e-4
    assert second["kl"] > 1e-7


@pytest.mark.parametrize("tuner", ["full", "lora"])
@pytest.mark.parametrize("named", ["ref_model", "ref_adapters"])
def test_a_named_reference_scores_like_its_plain_forward(model_dir, tmp_path, tuner, named):
    if named == "ref_model":
        path = save_model(tmp_path / "other", "mistral", seed=5)
        plain = AutoModelForCausalLM.from_pretrained(path)
    else:
        path = save_adapter(model_dir, tmp_path / "other")
        plain = AutoPeftModelForCausalLM.from_pretrained(path)
    with trainer_for(options(model_dir, tmp_path, tuner_type=tuner, temperature=0.6, **{named: path})) as trainer:
        for row in advantaged(take(trainer)):
            ids = torch.tensor([*row.prefix.token_ids, *row.token_ids])
            expected = (plain(ids[None]).logits[0, :-1] / 0.6).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            torch.testing.assert_close(
                torch.tensor(row.ref_logprobs), expected[-len(row.token_ids) :], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_the_reference_follows_the_policy(model_dir, tmp_path, tuner):
    settings = dict(sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.25, max_steps=2)
    with trainer_for(options(model_dir, tmp_path, tuner_type=tuner, **settings)) as trainer:
        start = [own.clone() for own, _ in trainer.backend.reference.followers]
        train(trainer)
        assert any(
            not torch.equal(first, own)
            for first, (own, _) in zip(start, trainer.backend.reference.followers, strict=True)
        )
        for first, (own, live) in zip(start, trainer.backend.reference.followers, strict=True):
            torch.testing.assert_close(own, 0.75 * first + 0.25 * live.detach())


def test_truncated_sampling_leaves_the_ratio_at_one(model_dir, tmp_path):
    folder = rlft.rlhf(**options(model_dir, tmp_path, temperature=0.6, top_p=0.8, top_k=20)).folder
    assert read_log(folder)[0]["rollout/logprob_gap"] < 1e-4


def test_trained_tokens_are_the_sampled_ones(tmp_path):
    """Pad equals eos, there is a second stop id, and the generation config is nearly greedy."""
    model = tmp_path / "model"
    save_model(model, pad_token_id=EOS)
    stops = [EOS, END, *range(10, 50)]
    (model / "generation_config.json").write_text(json.dumps(dict(eos_token_id=stops, do_sample=True, top_k=1)))
    settings = dict(stop_words=[], max_completion_length=4, per_device_train_batch_size=32)
    with trainer_for(options(str(model), tmp_path, **settings)) as trainer:
        rows = advantaged(take(trainer))
        trainer.source.catch_up()
    reasons = [line["finish_reason"] for line in read_log(tmp_path / "run", "completions.jsonl")]
    assert set(reasons) == {"stop", "length"} and len({tuple(row.token_ids.tolist()) for row in rows[:4]}) == 4
    for row, reason in zip(rows, reasons, strict=True):
        assert row.loss_mask.all() and len(row.token_ids) <= 4
        assert (row.token_ids[-1].item() in stops) == (reason == "stop")


def test_an_on_policy_step_needs_no_old_policy_pass(model_dir, tmp_path):
    with trainer_for(options(model_dir, tmp_path, beta=0, num_iterations=2, max_steps=3)) as trainer:
        trainer.backend.policies["policy"].read = None
        assert len(train(trainer)) == 3


def test_steps_may_straddle_rollouts(model_dir, tmp_path):
    settings = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, steps_per_generation=3, max_steps=3)
    folder = rlft.rlhf(**options(model_dir, tmp_path, **settings)).folder
    assert [line["step"] for line in read_log(folder, "completions.jsonl")] == [1] * 12 + [2] * 12
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in read_log(folder))


def test_kl_in_reward_moves_the_advantages(model_dir, tmp_path):
    other = save_model(tmp_path / "other", seed=5)
    settings = dict(ref_model=other, kl_in_reward=True, scale_rewards="none", beta=0.5)
    with trainer_for(options(model_dir, tmp_path, **settings)) as trainer:
        rows = advantaged(take(trainer))[:4]
    rewards = torch.tensor(checksum([row.token_ids.tolist() for row in rows]))
    rewards -= 0.5 * torch.tensor([(row.rollout_logprobs - row.ref_logprobs).sum() for row in rows])
    assert [row.advantage for row in rows] == pytest.approx((rewards - rewards.mean()).tolist(), abs=1e-3)


@pytest.mark.parametrize(("flat_draws", "expected_draws", "groups_with_spread"), [(1, 3, 2), (9, 4, 0)])
def test_dynamic_sampling_is_bounded(model_dir, tmp_path, flat_draws, expected_draws, groups_with_spread):
    draws = []

    def one_group_with_spread(completions, **_):
        draws.append(completions)
        return [0] * 7 + [len(draws) > flat_draws]

    with trainer_for(
        options(model_dir, tmp_path, dynamic_sample=True, reward_funcs=[one_group_with_spread])
    ) as trainer:
        draws.clear()
        rows = take(trainer)
    assert (len(rows), len(draws)) == (8, expected_draws)
    assert sum(row.advantage > 0 for row in rows) == groups_with_spread


def test_a_reward_without_spread_is_explained(model_dir, tmp_path, capsys):
    rlft.rlhf(
        **options(model_dir, tmp_path, reward_funcs=[lambda completions, **_: [1] * len(completions)], max_steps=4)
    )
    assert capsys.readouterr().err.count("no reward spread") == 1


def test_a_step_without_loss_tokens_is_harmless(model_dir, tmp_path):
    settings = dict(stop_words=[], max_completion_length=1, overlong_filter=True, num_iterations=2, max_steps=2)
    folder = rlft.rlhf(**options(model_dir, tmp_path, top_entropy_quantile=0.5, **settings)).folder
    assert [(line["loss"], line["grad_norm"]) for line in read_log(folder)] == [(0, 0)] * 2


def test_an_engine_with_other_weights_stops_the_run_before_the_update(model_dir, tmp_path):
    with trainer_for(options(model_dir, tmp_path)) as trainer:
        model = trainer.backend.weights.module
        edit_completions(trainer.source.collector.engine, lambda _, c: replace(c, logprobs=[p - 1 for p in c.logprobs]))
        before = weights(model)
        with pytest.raises(RunError, match="other weights"):
            trainer.train_step()
        assert torch.equal(weights(model), before)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model_dir, tmp_path):
    with trainer_for(options(model_dir, tmp_path, max_steps=9)) as trainer:
        model = trainer.backend.policies["policy"].model
        model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
        before = weights(model)
        with pytest.raises(RunError, match="not finite"):
            train(trainer)
        assert trainer.run.step == 2 and torch.equal(weights(model), before)


def test_small_updates_survive_bfloat16(model_dir, tmp_path):
    """Each step is under half the spacing of bfloat16 at 1, where the norms' weights start."""
    settings = dict(torch_dtype="bfloat16", learning_rate=1e-3, adam_epsilon=1e-8, max_steps=10, beta=0)
    with trainer_for(options(model_dir, tmp_path, **settings)) as trainer:
        train(trainer)
        assert (trainer.backend.policies["policy"].model.model.norm.weight != 1).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_shorter_is_learned_in_every_precision(model_dir, tmp_path, dtype):
    settings = dict(learning_rate=2e-3, adam_epsilon=1e-8, max_steps=15, beta=0, per_device_train_batch_size=32)
    folder = rlft.rlhf(**options(model_dir, tmp_path, torch_dtype=dtype, reward_funcs=[shorter], **settings)).folder
    lengths = [line["completions/mean_length"] for line in read_log(folder)]
    assert fmean(lengths[-3:]) < 0.6 * fmean(lengths[:3])


def test_qlora_trains(model_dir, tmp_path):
    folder = rlft.rlhf(**options(model_dir, tmp_path, tuner_type="lora", quant_method="bnb", max_steps=2)).folder
    first, second = read_log(folder)
    assert first["kl"] < 1e-9 < second["kl"] and second["rollout/logprob_gap"] < 0.05


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant_with_warmup"])
def test_learning_rates_are_those_of_transformers(model_dir, tmp_path, kind):
    args = parse_job(
        RLHFArguments, options(model_dir, tmp_path, lr_scheduler_type=kind, warmup_ratio=0.25, max_steps=10)
    )
    rate = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], lr=0.1), 3, 10).lr_lambdas[0]
    assert [OnlineSchedule(args, 9).learning_rate(i) for i in range(10)] == pytest.approx(
        [0.1 * rate(i) for i in range(10)]
    )


def test_each_epoch_takes_each_prompt_at_most_once_in_a_new_order(model_dir, tmp_path):
    schedule = OnlineSchedule(
        parse_job(RLHFArguments, options(model_dir, tmp_path, max_steps=-1, save_strategy="epoch")), 11
    )
    epochs = [[i for start in range(e, e + 10, 2) for i in schedule.rows_at(start)] for e in (0, 10)]
    assert all(len(set(epoch)) == 10 for epoch in epochs) and epochs[0] != epochs[1]
    assert [step for step in range(1, schedule.total_steps + 1) if schedule.saves(step)] == [5, 10, 15]

"""However a step is split, its gradient is the same."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlft.backends.splitting import micro_batches, rank_shares, tokens_in
from rlft.backends.transformers.micro_batches import MOST_ACTIVATION_BYTES, MicroBatcher
from rlft.data.sample import Prefix, Sample
from rlft.errors import RunError
from rlft.model.checkpointing import Checkpointing
from rlft.model.loading import find_device
from tests.tiny import save_model
from tests.trainer.runs import gradients, options, relative_error, take, train, trainer_for

SPLITS = [
    dict(per_device_train_batch_size=2, gradient_accumulation_steps=4),
    dict(per_device_train_batch_size=1, gradient_accumulation_steps=8, steps_per_generation=4),
    dict(mini_batch_size=3),
    dict(max_tokens_per_pass=40, gradient_checkpointing=True),
    dict(padding_free=False, max_tokens_per_pass=100),
]


@pytest.mark.parametrize(
    "objective",
    [
        dict(loss_type="grpo"),
        dict(loss_type="dapo", overlong_filter=True, top_entropy_quantile=0.4, entropy_coef=0.1, tuner_type="lora"),
    ],
)
def test_no_split_changes_the_gradient(model_dir, tmp_path, objective):
    expected = gradients(options(model_dir, tmp_path, max_steps=2, **objective))
    for number, split in enumerate(SPLITS):
        actual = gradients(options(model_dir, tmp_path / str(number), max_steps=2, **objective, **split))
        assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-5, split


def test_a_larger_rollout_does_not_change_its_first_step(model_dir, tmp_path):
    expected = gradients(options(model_dir, tmp_path / "a", loss_type="dapo"))
    actual = gradients(options(model_dir, tmp_path / "b", loss_type="dapo", steps_per_generation=3))
    assert relative_error(actual[0], expected[0]) < 1e-5


def test_skipping_rows_without_advantage_keeps_the_gradient(model_dir, tmp_path, monkeypatch):
    def first_group_is_flat(completions, **_):
        return [0, 0, 0, 0, 1, 2, 0, 1]

    def run(folder):
        with trainer_for(options(model_dir, folder, beta=0, reward_funcs=[first_group_is_flat])) as trainer:
            computed = trainer.method.forward_backward(take(trainer)).logprobs
            return len(computed), trainer.backend.optimizer.gradient.clone()

    rows, gradient = run(tmp_path / "skipped")
    monkeypatch.setattr("rlft.arguments.objective.ObjectiveArguments.needs_advantage", False)
    all_rows, expected = run(tmp_path / "whole")
    assert (rows, all_rows) == (2, 8)
    assert (gradient - expected).norm() < 1e-5 * expected.norm()


def limit_memory(trainer, most_tokens):
    """Run out of memory in a large pass, after part of its gradient has been added."""
    policy = trainer.backend.policies["policy"]
    learn = policy.learn

    def limited(rows, *arguments, **settings):
        output = learn(rows, *arguments, **settings)
        if tokens_in(rows, policy.packed) > most_tokens:
            raise torch.OutOfMemoryError
        return output

    policy.learn = limited


def test_running_out_of_memory_gives_the_same_update(model_dir, tmp_path):
    expected = gradients(options(model_dir, tmp_path / "a"))
    with trainer_for(options(model_dir, tmp_path / "b")) as trainer:
        limit_memory(trainer, 45)
        assert relative_error(train(trainer)[0], expected[0]) < 1e-5


def record_micro_batches(trainer):
    policy, seen = trainer.backend.policies["policy"], []
    learn = policy.learn

    def recorded(samples, *arguments, checkpointing, **settings):
        seen.append((len(samples), checkpointing))
        return learn(samples, *arguments, checkpointing=checkpointing, **settings)

    policy.learn = recorded
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "fsdp"), [("qwen2", False), ("gemma4", True), ("qwen3_5_moe", True)])
def test_activations_go_to_the_host_when_nothing_else_fits(tmp_path, monkeypatch, family, fsdp):
    model = save_model(tmp_path / "model", family)
    expected = gradients(options(model, tmp_path / "a"))
    monkeypatch.setattr(MicroBatcher, "allowance", 0)
    monkeypatch.setattr("rlft.model.checkpointing.TILE_TOKENS", 16)
    with trainer_for(options(model, tmp_path / "b", fsdp_offload=fsdp, fsdp=fsdp)) as trainer:
        seen = record_micro_batches(trainer)
        assert relative_error(train(trainer)[0], expected[0]) < 1e-4
    assert set(seen) == {(1, Checkpointing.OFFLOADED)}


def test_a_long_prompt_stays_shared_while_memory_allows(model_dir, tmp_path, monkeypatch):
    """Every prompt is longer here than a micro-batch needs to be."""
    monkeypatch.setitem(MOST_ACTIVATION_BYTES, find_device().type, 0)
    monkeypatch.setattr("rlft.backends.transformers.micro_batches.FEWEST_EFFICIENT_TOKENS", 1)
    with trainer_for(options(model_dir, tmp_path)) as trainer:
        seen = record_micro_batches(trainer)
        train(trainer)
    assert seen and all(samples % 4 == 0 for samples, _ in seen)


def test_a_row_that_never_fits_ends_the_run_with_advice(model_dir, tmp_path):
    with trainer_for(options(model_dir, tmp_path)) as trainer, pytest.raises(RunError, match="max_completion_length"):
        limit_memory(trainer, 5)
        train(trainer)


def test_long_rows_do_not_switch_the_rope_of_short_ones(tmp_path):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    model = save_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    settings = dict(rollout_importance_sampling_mode="none", max_logprob_gap=10, per_device_train_batch_size=16)
    alone = gradients(options(model, tmp_path / "a", mini_batch_size=1, **settings))
    assert relative_error(gradients(options(model, tmp_path / "b", **settings))[0], alone[0]) < 1e-5


groups = st.lists(st.tuples(st.integers(1, 50), st.lists(st.integers(1, 50), min_size=1, max_size=6)), max_size=6)


def make_rows(shapes):
    return [
        Sample.of(Prefix.of((number,) * prompt), [0] * length)
        for number, (prompt, lengths) in enumerate(shapes)
        for length in lengths
    ]


@given(groups, st.booleans(), st.integers(1, 300), st.none() | st.integers(1, 5))
def test_batches_hold_every_row_once_within_their_limits(shapes, packed, max_tokens, max_rows):
    rows = make_rows(shapes)
    batches = micro_batches(rows, packed, max_tokens, max_rows)
    assert sorted(id(row) for part in batches for row in part) == sorted(map(id, rows))
    for part in batches:
        assert len(part) == 1 or tokens_in(part, packed) <= max_tokens
        assert len(part) <= (max_rows or len(rows))


@given(groups, st.integers(1, 5))
def test_ranks_get_every_row_once_and_equal_tokens(shapes, ranks):
    rows = make_rows(shapes)
    shares = rank_shares(rows, False, ranks)
    assert [row for share in shares for row in share] == rows
    for share in shares:
        assert abs(sum(map(len, share)) - sum(map(len, rows)) / ranks) <= max(map(len, rows), default=0)

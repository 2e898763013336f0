"""Whole training steps: every option that TRL's GRPOTrainer shares, the Liger back end, and a plugin's objective."""

import math
from dataclasses import replace
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from rlft.objectives import OBJECTIVES
from tests.trainer.oracle import both_gradients
from tests.trainer.runs import checksum, gradients, options, read_log, relative_error

# The second step reuses the rollouts under a policy that has moved, so ratios, clips and KL all act.
REUSED = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.02}
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
TRL_NAMES = {
    "tau_pos": "sapo_temperature_pos",
    "tau_neg": "sapo_temperature_neg",
    "off_policy_sequence_mask_delta": "off_policy_mask_threshold",
    "rollout_importance_sampling_threshold": "vllm_importance_sampling_clip_max",
}


def assert_same_steps(actual, expected):
    assert len(actual) == 2
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-4


def in_trls_names(shared):
    return {TRL_NAMES.get(name, name): value for name, value in shared.items()}


@pytest.mark.parametrize(
    "shared",
    [
        {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.3, **ACCUMULATED},
        {"importance_sampling_level": "sequence", "epsilon": 0.01, "beta": 1.0, "use_bias_correction_kl": True},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "scale_rewards": "batch", **ACCUMULATED},
        {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "none", **ACCUMULATED},
        {"loss_type": "sapo", "tau_pos": 2.0, "tau_neg": 3.0},
        {"off_policy_sequence_mask_delta": 0.01},
        {"delta": 1.1, "epsilon": 0.05},
        {"loss_type": "vespo", "vespo_k_pos": 1.5, "vespo_lambda_neg": 1.0, **ACCUMULATED},
        {"loss_type": "bnpo", "top_entropy_quantile": 0.4, "entropy_coef": 0.5},  # one micro-batch, which TRL pools
        {"loss_type": "dr_grpo", "sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 1.0, "num_iterations": 1},
    ],
    ids=lambda shared: "-".join(shared),
)
def test_shared_options_give_trls_gradient(model_dir, tmp_path, shared):
    assert_same_steps(*both_gradients(model_dir, tmp_path, REUSED | shared, in_trls_names(shared)))


@pytest.mark.parametrize(
    ("loss_type", "mode"),
    [("grpo", "token_truncate"), ("vespo", "token_mask"), ("cispo", "sequence_truncate"), ("dapo", "sequence_mask")],
)
def test_rollout_correction_gives_trls_gradient(model_dir, tmp_path, loss_type, mode):
    def drift(completion):
        pairs = zip(completion.token_ids, completion.logprobs, strict=True)
        return replace(completion, logprobs=[logprob + 0.3 * math.sin(token) for token, logprob in pairs])

    def pretend_vllm_sampled(trainer):
        """TRL corrects only with vLLM on, which its loss reads from this flag alone."""
        compute_loss = trainer._compute_loss

        def corrected(model, inputs):
            with patch.object(trainer, "use_vllm", True):
                return compute_loss(model, inputs)

        trainer._compute_loss = corrected

    shared = {
        "loss_type": loss_type,
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_min": 0.8,
        "rollout_importance_sampling_threshold": 1.25,
    }
    ours = REUSED | shared | {"max_logprob_gap": 10}
    assert_same_steps(*both_gradients(model_dir, tmp_path, ours, in_trls_names(shared), drift, pretend_vllm_sampled))


def test_gdpo_and_unscored_completions_give_trls_gradient(model_dir, tmp_path):
    def odd_lengths(completion_ids, **_):
        return [10.0 * len(ids) if len(ids) % 2 else None for ids in completion_ids]

    shared = {"reward_weights": [1.0, 0.5]}
    ours = REUSED | shared | {"reward_funcs": [checksum, odd_lengths], "scale_rewards": "gdpo"}
    theirs = shared | {"multi_objective_aggregation": "normalize_then_sum"}
    assert_same_steps(*both_gradients(model_dir, tmp_path, ours, theirs))


def test_the_overlong_filter_gives_trls_gradient(model_dir, tmp_path):
    def end_even_rows(completion):
        """TRL takes every completion that does not end in EOS for a truncated one."""
        if completion.token_ids[0] % 2:
            return replace(completion, finish_reason="length")
        return replace(completion, token_ids=[*completion.token_ids[:-1], eos], finish_reason="stop")

    eos = AutoTokenizer.from_pretrained(model_dir).eos_token_id
    ours = {"overlong_filter": True, "rollout_importance_sampling_mode": "none", "max_logprob_gap": 10}
    theirs = {"mask_truncated_completions": True}
    assert_same_steps(
        *both_gradients(model_dir, tmp_path, REUSED | ours | {"loss_type": "dapo"}, theirs, end_even_rows)
    )


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "sapo"])
def test_liger_gives_our_gradient_under_any_split(model_dir, tmp_path, loss_type):
    expected = gradients(options(model_dir, tmp_path / "ours", loss_type=loss_type, **REUSED))
    split = {"use_liger_loss": True, "mini_batch_size": 3, **ACCUMULATED}
    assert_same_steps(gradients(options(model_dir, tmp_path, loss_type=loss_type, **REUSED, **split)), expected)


PLUGIN = """
from rlft.loss import register_objective

@register_objective("reinforce", normalizer="row_mean")
def reinforce(tokens, options):
    tokens.metrics["reinforce/ratio"] = tokens.ratio
    return -tokens.advantages * tokens.logprobs
"""


def test_a_plugins_objective_trains(model_dir, tmp_path):
    """On-policy, REINFORCE has the gradient of GRPO."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    plugin = {"external_plugins": [str(tmp_path / "plugin.py")], "loss_type": "reinforce"}
    with patch.dict(OBJECTIVES):
        actual = gradients(options(model_dir, tmp_path, max_steps=2, **plugin))
    assert_same_steps(actual, gradients(options(model_dir, tmp_path / "grpo", max_steps=2)))
    assert read_log(tmp_path / "run")[-1]["reinforce/ratio"] == pytest.approx(1)

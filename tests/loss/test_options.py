import pytest

from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.parsing import parse
from rlft.errors import UserError


@pytest.mark.parametrize(
    "options",
    [
        {"scale_rewards": "gdpo", "advantage_estimator": "rloo"},
        {"kl_in_reward": True, "scale_rewards": "gdpo"},
        {"use_bias_correction_kl": True, "kl_in_reward": True},
        {"loss_type": "vespo", "rollout_importance_sampling_mode": "sequence_mask"},
        {"vllm_importance_sampling_mode": "token_mask", "rollout_importance_sampling_mode": "sequence_mask"},
        {"vllm_importance_sampling_clip_min": 3},
    ],
    ids=str,
)
def test_conflicts_are_named(options):
    with pytest.raises(UserError, match=f"--{next(iter(options))}"):
        parse(ObjectiveArguments, options)


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon_high": 0.28, "loss_type": "cispo"},
        {"delta": 2, "loss_type": "sapo"},
        {"tau_pos": 2},
        {"use_bias_correction_kl": True, "beta": 0},
        {"rollout_importance_sampling_threshold": 3, "rollout_importance_sampling_mode": "none"},
    ],
    ids=str,
)
def test_an_option_that_will_not_do_what_it_seems_gets_a_notice(options):
    notices = []
    parse(ObjectiveArguments, options, notify=notices.append)
    assert len(notices) == 1 and f"--{next(iter(options))}" in notices[0]

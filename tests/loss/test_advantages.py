import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlft.arguments.objective import ObjectiveArguments
from rlft.trainer.advantages import advantages, total_rewards

NAN = torch.nan
EVERY_WAY = [
    *({"scale_rewards": scale} for scale in ("group", "batch", "none", "gdpo")),
    {"advantage_estimator": "rloo", "beta": 0},
    {"advantage_estimator": "reinforce_plus_plus", "beta": 0},
]


def compute(rewards, group_size, kl=None, **options):
    scores = torch.tensor(rewards).view(len(rewards), -1)
    return advantages(
        scores,
        torch.ones(scores.shape[1]),
        [i // group_size for i in range(len(scores))],
        ObjectiveArguments(**options),
        kl,
    ).tolist()


def standardized(values):
    return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-4) for value in values]


def test_totals_skip_what_is_unscored():
    totals = total_rewards(torch.tensor([[1, 2], [NAN, 2], [NAN, NAN]]), torch.tensor([1.0, 0.5]))
    torch.testing.assert_close(totals, torch.tensor([2, 1, NAN]), equal_nan=True)


@given(st.lists(st.integers(-5, 5).map(float), min_size=6, max_size=6))
def test_each_estimator_and_scaling(rewards):
    groups = rewards[:3], rewards[3:]
    centred = [reward - statistics.mean(group) for group in groups for reward in group]
    for options, expected in [
        ({}, standardized(groups[0]) + standardized(groups[1])),
        ({"scale_rewards": "none"}, centred),
        ({"scale_rewards": "batch"}, [value / (statistics.stdev(rewards) + 1e-4) for value in centred]),
        ({"advantage_estimator": "rloo"}, [own - (sum(group) - own) / 2 for group in groups for own in group]),
        ({"advantage_estimator": "reinforce_plus_plus"}, standardized(centred)),
    ]:
        assert compute(rewards, 3, beta=0, **options) == pytest.approx(expected, abs=1e-5)


def test_gdpo_standardises_each_reward_before_the_sum():
    small, large = [0.0, 1, 1, 0, 0, 1], [100.0, 300, 200, 50, 50, 50]
    parts = [standardized(column[:3]) + standardized(column[3:]) for column in (small, large)]
    expected = standardized([a + b for a, b in zip(*parts, strict=True)])
    assert compute(list(zip(small, large, strict=True)), 3, scale_rewards="gdpo") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
def test_unscored_is_not_zero(options):
    high, unscored, low, *rest = compute([1, NAN, 0, NAN, 5, NAN, NAN, NAN, NAN], 3, **options)
    assert high > 0 and low == pytest.approx(-high) and unscored == 0 and rest == [0] * 6


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
@given(constant=st.floats(-1e6, 1e6), others=st.lists(st.floats(0, 1), min_size=7, max_size=7))
def test_a_constant_group_is_exactly_zero(options, constant, others):
    assert compute([constant] * 7 + others, 7, **options)[:7] == [0] * 7


def test_kl_in_reward_comes_off_before_the_baseline():
    kl = torch.tensor([2.0, 0.0, 4.0])
    assert compute([1.0, 1, 0], 3, kl, beta=0.25, kl_in_reward=True) == pytest.approx(standardized([0.5, 1, -1]))
    assert compute([1.0, 1, 0], 3, kl, beta=0.25) == pytest.approx(standardized([1, 1, 0]))
    rloo = ObjectiveArguments(advantage_estimator="rloo")
    assert rloo.kl_in_advantage and not rloo.kl_in_loss

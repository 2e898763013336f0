"""--max_resample_times bounds the batches that --dynamic_sample draws."""

import pytest

from tests.trainer.runs import options, take, trainer_for


@pytest.mark.parametrize("times, flat_draws, draws_made, with_spread", [(1, 9, 2, 0), (5, 9, 6, 0), (5, 4, 5, 2)])
def test_the_extra_rollouts_stop_at_the_limit_or_with_enough_spread(
    model_dir, tmp_path, times, flat_draws, draws_made, with_spread
):
    draws = []

    def flat_at_first(completions, **_):
        draws.append(completions)
        return [0, 0, 0, len(draws) > flat_draws] * 2

    settings = dict(
        dynamic_sample=True, max_resample_times=times, reward_funcs=[flat_at_first], max_completion_length=2
    )
    with trainer_for(options(model_dir, tmp_path, **settings)) as trainer:
        draws.clear()
        rows = take(trainer)
    assert (len(draws), len(rows), sum(row.advantage > 0 for row in rows)) == (draws_made, 8, with_spread)

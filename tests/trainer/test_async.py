"""--async_generate on the embedded engine."""

import pytest

import rlft
from tests.trainer.runs import options, read_log


def column(folder, name):
    return [line[name] for line in read_log(folder) if "loss" in line]


@pytest.mark.parametrize(("limit", "staleness"), [(1, [0, 1, 1, 1]), (2, [0, 1, 2, 2])])
def test_rollouts_are_at_most_so_stale_corrected_and_resumed(model_dir, tmp_path, monkeypatch, limit, staleness):
    monkeypatch.setattr("rlft.engines.embedded.engine.REPEATABLE_DEVICES", ())  # so that samples pause, as on a GPU
    settings = dict(async_generate=True, max_staleness=limit, learning_rate=0.01, max_steps=4, save_steps=2)
    folder = rlft.rlhf(**(job := options(model_dir, tmp_path, **settings))).folder
    first, *later = column(folder, "rollout/logprob_gap")
    assert column(folder, "rollout/staleness") == staleness
    assert first < 1e-4 and max(later) > 1e-3
    assert any(abs(mean - 1) > 1e-4 for mean in column(folder, "rollout_correction/is_weight_mean"))
    prompts = [line["prompt"] for line in read_log(folder, "completions.jsonl")]
    assert len(set(prompts)) == 8

    rlft.rlhf(**job | {"resume_from_checkpoint": str(folder / "checkpoint-2")})
    assert column(folder, "rollout/staleness")[2:] == [0, 1]
    assert [line["prompt"] for line in read_log(folder, "completions.jsonl")] == prompts


def test_an_evaluation_samples_from_the_present_weights_alone(model_dir, tmp_path):
    settings = dict(split_dataset_ratio=0.1, eval_steps=1, learning_rate=0.01, max_steps=2)
    plain, ahead = (
        rlft.rlhf(**options(model_dir, tmp_path / str(flag), async_generate=flag, **settings)) for flag in (False, True)
    )
    # The first step's rollout, and so the weights after it, are the same.
    assert plain.evaluations[1].replies == ahead.evaluations[1].replies != plain.evaluations[0].replies

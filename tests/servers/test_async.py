import pytest

import rlft
from tests.trainer.runs import options, read_log

pytestmark = pytest.mark.vllm


def test_async_rollouts_are_one_step_stale_and_corrected(model_dir, tmp_path):
    settings = dict(use_vllm=True, vllm_enforce_eager=True, async_generate=True, learning_rate=0.03, max_steps=4)
    result = rlft.rlhf(**options(model_dir, tmp_path, split_dataset_ratio=0.1, eval_steps=2, **settings))
    first, *later = (line for line in read_log(result.folder) if "loss" in line)
    assert first["rollout/logprob_gap"] < 1e-4
    assert first["rollout_correction/is_weight_mean"] == pytest.approx(1, abs=1e-4)
    assert [line["rollout/staleness"] for line in later] == [1, 1, 1]
    for line in later:
        assert line["rollout/logprob_gap"] > 1e-3 and abs(line["rollout_correction/is_weight_mean"] - 1) > 1e-4
    assert [evaluation.step for evaluation in result.evaluations] == [0, 2, 4]
    assert len({line["prompt"] for line in read_log(result.folder, "completions.jsonl")}) == 8

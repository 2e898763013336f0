"""The rows in a step, when --gradient_accumulation_steps is not given."""

import pytest

import rlft
from rlft.checkpoints.saved import Saved
from tests.distill.jobs import gkd
from tests.stages.jobs import ROWS, write


@pytest.mark.parametrize("method", ["sft", "kto", "gkd"])
def test_a_new_run_takes_16_and_a_resumed_one_keeps_its_own(method, train, model_dir, tmp_path):
    data = write(
        tmp_path / "many.jsonl", [row | {"query": f"q{i}", "label": i % 2 > 0} for i, row in enumerate(ROWS * 3)]
    )

    def run(folder, **more):
        more = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": None} | more
        if method == "gkd":
            result = rlft.rlhf(**gkd(model_dir, tmp_path / folder, **more))
        else:
            result = train(method, dataset=data, output_dir=str(tmp_path / folder), **more)
        saved = Saved.at(result.checkpoint)
        return saved.step, saved.batch["step_rows"]

    assert run("new") == (1, 16)
    assert run("old", gradient_accumulation_steps=1) == (1, 2)
    assert run("old", resume_from_checkpoint="auto", max_steps=2) == (2, 2)

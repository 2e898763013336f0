"""Each stage in half precision on a GPU, where autocast and TRL's kernels act."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.comparing import tensors
from tests.stages.jobs import LINEAR, losses
from tests.tiny import save_model
from tests.trainer.runs import relative_error

pytestmark = pytest.mark.gpu


def second_update(result):
    """The saved weights are rounded, so the rate is large enough to show through."""
    before, after = (load_file(next(Path(result.folder, f"checkpoint-{n}").glob("*.safetensors"))) for n in (1, 2))
    return {name: after[name].float() - before[name].float() for name in before}


@pytest.mark.parametrize(
    ("method", "tuner", "dtype", "family"),
    [
        *((method, tuner, "bfloat16", "llama") for method in ("sft", "dpo", "kto", "rm") for tuner in ("lora", "full")),
        ("sft", "lora", "float16", "llama"),
        ("sft", "full", "bfloat16", "qwen3_moe"),
    ],
)
def test_half_precision_makes_the_update_of_float32(train, tmp_path, method, tuner, dtype, family):
    model = save_model(tmp_path / "model", family, dtype=torch.bfloat16)
    job = LINEAR | dict(model=model, tuner_type=tuner, max_steps=2, save_steps=1, warmup_steps=1, learning_rate=0.5)
    exact, half = train(method, **job), train(method, **job, torch_dtype=dtype)
    assert losses(half) == pytest.approx(losses(exact), rel=0.03)
    assert relative_error(second_update(half), second_update(exact)) < 0.15


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_run_in_half_precision_resumes(train, tmp_path, dtype):
    job = dict(torch_dtype=dtype, max_steps=4, save_steps=2, per_device_train_batch_size=3, add_version=False)
    whole = train("sft", **job, **LINEAR)
    source = whole.folder / "checkpoint-2"
    resumed = train("sft", **job, **LINEAR, resume_from_checkpoint=source, output_dir=tmp_path / "resumed")
    assert losses(resumed) == pytest.approx(losses(whole)[2:], rel=0.01)
    assert relative_error(*(tensors(run.checkpoint / "state", "exp_avg/") for run in (resumed, whole))) < 0.02

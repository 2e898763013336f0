import pytest

import rlft
from tests.stages.jobs import ROWS, write


@pytest.fixture
def options(model_dir, tmp_path):
    data = write(tmp_path / "rows.jsonl", [row | {"label": i % 4 > 0} for i, row in enumerate(ROWS)])
    return {
        "model": model_dir,
        "dataset": data,
        "torch_dtype": "float32",
        "tuner_type": "full",
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "max_steps": 1,
        "logging_steps": 1,
        "lr_scheduler_type": "constant",
        "report_to": "none",
        "output_dir": str(tmp_path / "runs"),
    }


@pytest.fixture
def train(options):
    def train(method, **more):
        return rlft.sft(**options | more) if method == "sft" else rlft.rlhf(rlhf_type=method, **options | more)

    return train

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # TRL imports vLLM while tests are collected, before rlft can say so

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny fp32 Llama with its tokenizer, saved as a user's model folder would be."""
    from tests.tiny import save_model

    return save_model(tmp_path_factory.mktemp("llama"))

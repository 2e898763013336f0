"""Whole runs with real vLLM, in both modes, in one process and in two."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

import rlft
from tests.servers.helpers import Deployment
from tests.tiny import save_model
from tests.trainer.runs import options, read_log

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    flags = ["--model", model_dir, "--vllm_enable_lora", "true"]
    with closing(Deployment(tmp_path_factory.mktemp("deploy") / "log", *flags)) as server:
        yield server.wait()


@pytest.fixture
def job(model_dir, tmp_path, mode, request):
    """Large updates, and a shared system prompt that fills two blocks of the prefix cache."""
    engine = {"vllm_server_port": [request.getfixturevalue("server").port]} if mode == "server" else {}
    run = {"system": "long " * 60, "learning_rate": 3e-3, "adam_epsilon": 1e-8, "top_p": 0.9, "max_steps": 3}
    return options(model_dir, tmp_path, use_vllm=True, **engine, **run)


def gaps(folder):
    return [line["rollout/logprob_gap"] for line in read_log(folder)]


@pytest.mark.parametrize("tuner", [{"tuner_type": "full"}, {"tuner_type": "lora", "vllm_enable_lora": True}], ids=str)
@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_the_engine_follows_training_and_a_resume(job, tuner):
    rlft.rlhf(**job | tuner)
    folder = rlft.rlhf(**job | tuner | {"max_steps": 6, "resume_from_checkpoint": "auto"}).folder
    assert [line["step"] for line in read_log(folder)] == [1, 2, 3, 4, 5, 6]
    assert max(gaps(folder)) < 1e-4


@pytest.mark.parametrize("mode", ["server"])
def test_sampling_during_the_update_is_one_step_behind(job):
    log = read_log(rlft.rlhf(**job | {"async_generate": True, "learning_rate": 1e-4}).folder)
    assert [line["rollout/staleness"] for line in log] == [0, 1, 1]
    assert log[0]["rollout/logprob_gap"] < 1e-4 < log[2]["rollout/logprob_gap"]


@pytest.mark.parametrize("mode", ["colocate"])
def test_distillation_samples_from_the_student(job, tmp_path):
    teacher = save_model(tmp_path / "teacher", seed=1)
    gkd = {"rlhf_type": "gkd", "teacher_model": teacher, "lmbda": 1, "gradient_accumulation_steps": 1}
    log = read_log(rlft.rlhf(**job | gkd).folder)
    assert all(line["divergence"] > 0 and line["rollout/logprob_gap"] < 1e-4 for line in log)


@pytest.mark.parametrize(
    "mode, layout",
    [
        ("colocate", {"per_device_train_batch_size": 2}),  # one group, so one rank has no requests
        ("colocate", {"vllm_tensor_parallel_size": 2, "deepspeed": "zero3"}),
        ("server", {"tuner_type": "lora", "deepspeed": "zero3"}),
    ],
    ids=str,
)
def test_two_ranks(job, layout, tmp_path, capfd):
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps(job | layout | {"reward_funcs": ["tests.trainer.runs.checksum"]}))
    environment = os.environ | {"NPROC_PER_NODE": "2", "VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": "."}
    subprocess.run([sys.executable, "-m", "rlft_cli", "rlhf", recipe], env=environment, check=True, timeout=600)
    assert "Traceback" not in capfd.readouterr().err
    assert len(gaps(job["output_dir"])) == 3 and max(gaps(job["output_dir"])) < 1e-4

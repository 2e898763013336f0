import os
import subprocess
import sys

from tests.trainer.runs import write_prompts

KEY = "k3y-that-stays-here"


def test_hosted_dashboards_get_the_metrics_and_no_key(model_dir, tmp_path):
    flags = f"--model {model_dir} --dataset {write_prompts(tmp_path)} --reward_funcs format --max_steps 1"
    flags += f" --max_completion_length 4 --report_to wandb swanlab --add_version false --vllm_server_api_key {KEY}"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}
    command = [sys.executable, "-m", "rlft_cli", "rlhf", *flags.split(), "--output_dir", "run"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | offline)

    written = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder in ("wandb", "swanlog"):
        assert any(b"grad_norm" in data for path, data in written.items() if folder in path.parts), folder
    assert not [path for path, data in written.items() if KEY.encode() in data]

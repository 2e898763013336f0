import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.trainer.runs import write_prompts

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_trains(model_dir, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "output", "*.egg-info", "__pycache__"))
    expected = {path.relative_to(source) for path in (source / "rlft").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "rlft", "rlft_cli"}
    assert not [path for path in expected if not (site / path).exists()]

    flags = f"--model {model_dir} --dataset {write_prompts(tmp_path)} --reward_funcs format --max_steps 1"
    command = [site / "bin" / "rlft", "rlhf", *flags.split(), "--max_completion_length", "4"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert list(tmp_path.glob("output/*/v0-*/checkpoint-1/adapter_model.safetensors"))

"""The distillation recipes and the benchmark, on tiny models."""

from pathlib import Path

import pytest

import rlft
from benchmarks import distill, trainers
from rlft_cli.recipe import read_recipe
from tests.distill.jobs import gkd, write_rows
from tests.trainer.runs import read_log


@pytest.mark.parametrize("name", ["gkd", "opsd", "grpo_teacher"])
def test_a_recipe_trains(name, model_dir, teacher_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    options, _ = read_recipe(f"examples/{name}.yaml")
    if "gsm8k" in options["dataset"]:
        rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(10)]
        (data,) = write_rows(tmp_path, rows)
        options |= dict(dataset=data, val_dataset=f"{data}#2")
    small = dict(per_device_train_batch_size=8, max_completion_length=8, max_steps=2, reward_workers=0)
    models = dict(model=model_dir, teacher_model=model_dir if name == "opsd" else teacher_dir)
    result = rlft.rlhf(**options | small | models | dict(report_to="none", output_dir=tmp_path))
    assert all(line["grad_norm"] > 0 for line in read_log(result.folder) if "step_time" in line)
    assert [list(evaluation.headlines) for evaluation in result.evaluations] == [["reward", "divergence"]] * 2
    assert list(result.checkpoint.glob("*.safetensors"))


def test_a_dry_run_shows_the_teacher(model_dir, teacher_dir, tmp_path, capsys):
    rlft.rlhf(**gkd(model_dir, tmp_path, teacher_model=teacher_dir, dry_run=True))
    output = capsys.readouterr().out
    assert "with a much longer hint" in output.partition("As the teacher sees it")[2].splitlines()[1]
    assert "GiB  the teacher" in output and "reference model" not in output


def test_both_sides_of_the_benchmark_compute_the_same_loss(tmp_path):
    case, folders = distill.CASES["tiny"], (str(tmp_path / "student"), str(tmp_path / "teacher"))
    trainers.save_model(case.shape, case.workload, folders[0])
    distill.save_teacher(case.shape, folders[1])
    ours, theirs = distill.time_gkd(case, *folders), distill.time_trl(case, *folders)
    assert ours["mean_length"] == theirs["mean_length"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)

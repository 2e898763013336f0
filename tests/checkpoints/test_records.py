"""Nothing that a run has written is lost, overwritten or trusted when it is damaged."""

import gc
import json
import os
import re
import resource
import shutil
import stat
from contextlib import contextmanager

import pytest

import rlft
from rlft.checkpoints.saved import check_files
from rlft.errors import RunError, UserError
from rlft.rewards.log_names import column_name, metric_name
from tests.checkpoints.test_folder import FORMAT_1, FORMAT_1_OPTIONS
from tests.saving.trips import exported
from tests.stages.jobs import ROWS, write
from tests.trainer.runs import checksum, options, read_log


@pytest.fixture(scope="module")
def finished(model_dir, tmp_path_factory):
    job = options(model_dir, tmp_path_factory.mktemp("two"), max_steps=2, save_steps=1, split_dataset_ratio=0.1)
    umask = os.umask(0o027)
    rlft.rlhf(**job)
    os.umask(umask)
    return job


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished["output_dir"], tmp_path / "run", symlinks=True)


@pytest.fixture
def auto(finished, run):
    return finished | dict(output_dir=str(run), resume_from_checkpoint="auto")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_auto_refuses_a_run_whose_only_checkpoint_was_renamed(run, auto):
    shutil.rmtree(run / "checkpoint-1")
    renamed, before = (run / "checkpoint-2").rename(run / "keep"), contents(run)
    with pytest.raises(UserError, match=f"renamed.*--resume_from_checkpoint {renamed}"):
        rlft.rlhf(**auto)
    assert contents(run) == before
    assert rlft.rlhf(**auto | dict(resume_from_checkpoint=renamed, max_steps=3)).checkpoint == run / "checkpoint-3"


@pytest.mark.parametrize("gone", [[2], [1, 2]])
def test_logs_that_no_checkpoint_covers_are_set_aside(run, auto, gone):
    logs, saved = {name: read_log(run, name) for name in ("logging.jsonl", "completions.jsonl")}, contents(run)
    for step in gone:
        shutil.rmtree(run / f"checkpoint-{step}")
    rlft.rlhf(**auto | dict(learning_rate=0.01))
    (aside,) = run.glob("superseded-*")
    for name, lines in logs.items():
        assert read_log(aside, name) and all(line in read_log(run, name) + read_log(aside, name) for line in lines)
    assert (aside / "args.json").read_bytes() == saved[run / "args.json"]


def test_a_finished_run_stays_as_it_is(run, auto, capsys):
    before = contents(run)
    with pytest.raises(UserError, match=r"has finished.*--learning_rate is 0.5, and was 0.1"):
        rlft.rlhf(**auto | dict(learning_rate=0.5))
    rlft.rlhf(**auto | dict(logging_steps=7))
    out = capsys.readouterr().out
    assert contents(run) == before and "nothing was trained" in out and "Model saved" not in out


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state/progress.json", lambda text: ""),
        ("state/progress.json", lambda text: text.replace('"position": 4', '"position": 6')),
        ("held_out.json", lambda text: text.replace('"since": 0', '"since": 1')),
    ],
)
def test_auto_falls_back_from_a_damaged_record(run, auto, capsys, file, damage):
    path = run / "checkpoint-2" / file
    path.write_text(damage(path.read_text()))
    rlft.rlhf(**auto)
    err = capsys.readouterr().err
    assert "Resumes: step 1" in err and f"checkpoint-2 ({path.name} is missing or damaged)" in err
    assert list(run.glob("superseded-*/checkpoint-2"))


def test_auto_falls_back_from_an_empty_progress_file_without_checksums(model_dir, tmp_path, capsys):
    for step in (1, 2):
        shutil.copytree(FORMAT_1, tmp_path / "run" / f"checkpoint-{step}")
    (tmp_path / "run" / "checkpoint-2" / "state" / "progress.json").write_text("")
    rlft.rlhf(**options(model_dir, tmp_path, **FORMAT_1_OPTIONS, resume_from_checkpoint="auto"))
    assert re.search(r"checkpoint-2 \(Cannot read \S*progress.json", capsys.readouterr().err)


@pytest.mark.parametrize("file", ["state/tensors.safetensors", "model.safetensors"])
def test_zeroed_bytes_in_tensors_are_detected(run, auto, file):
    with (run / "checkpoint-2" / file).open("r+b") as tensors:
        tensors.seek(-64, os.SEEK_END)
        tensors.write(bytes(64))
    before = contents(run)
    with pytest.raises(UserError, match=r"safetensors is damaged.*--resume_from_checkpoint .*checkpoint-1"):
        rlft.rlhf(**auto | dict(max_steps=3))
    assert contents(run) == before
    rlft.rlhf(**auto | dict(resume_from_checkpoint=run / "checkpoint-1"))
    [aside] = run.glob(f"superseded-*/checkpoint-2/{file}")
    assert aside.read_bytes() == before[run / "checkpoint-2" / file]


def test_auto_does_not_go_back_behind_the_end_of_a_run_that_saved_only_weights(run, auto):
    shutil.rmtree(run / "checkpoint-2" / "state")  # checkpoint-1 stands for a stop, which always saves its state
    before = contents(run)
    with pytest.raises(UserError, match="checkpoint-2: it holds only weights"):
        rlft.rlhf(**auto | dict(save_only_model=True))
    assert contents(run) == before


def test_an_export_never_overwrites_a_runs_records(run):
    before = contents(run)
    with pytest.raises(UserError, match="holds a run"):
        exported(run / "checkpoint-1", run, exist_ok=True)
    assert contents(run) == before


def test_a_damaged_record_of_held_out_rows_starts_no_run(run, tmp_path):
    record, job = run / "last" / "held_out.json", options(str(run / "last"), tmp_path / "next")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"held_out": ""}))
    with pytest.raises(UserError, match=r"held_out\.json is damaged"):
        rlft.rlhf(**job)
    record.unlink()
    assert rlft.rlhf(**job).checkpoint.exists()


def test_damaged_weights_are_detected_without_resuming(run):
    check_files(run / "last")
    shutil.copy(run / "checkpoint-1" / "model.safetensors", run / "checkpoint-2")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        check_files(run / "checkpoint-2")


def test_every_file_has_the_mode_of_the_umask(run):
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents(run)} == {0o640}


def test_a_reward_cannot_overwrite_any_field_of_ours(model_dir, tmp_path, run):
    metrics, columns = (
        {key for line in read_log(run, log) for key in line} for log in ("logging.jsonl", "completions.jsonl")
    )
    metrics |= {name.removeprefix("eval_") for name in metrics}
    assert all(metric_name(name) != name for name in metrics) and all(column_name(name) != name for name in columns)

    def logs(completion_ids, log_metric, log_extra, **_):
        for name in (*metrics, "mine"):
            log_metric(name, -77)
        for name in (*columns, "mine"):
            log_extra(name, [-77] * len(completion_ids))
        return checksum(completion_ids)

    folder = rlft.rlhf(**options(model_dir, tmp_path / "logs", reward_funcs=[logs])).folder
    for log, names in ("logging.jsonl", metrics), ("completions.jsonl", columns):
        line = read_log(folder, log)[0]
        assert {name for name, value in line.items() if value == -77} == {"mine", *(f"logged/{n}" for n in names)}


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("size", "message"), [(500, "Cannot copy .* Set TMPDIR"), (3000, "Cannot save .*checkpoint-20")]
)
def test_a_failed_write_in_sft_is_one_plain_error(model_dir, tmp_path, capsys, size, message):
    job = dict(model=model_dir, dataset=write(tmp_path / "rows.jsonl", ROWS), output_dir=tmp_path / "run")
    with files_of_at_most(size):
        with pytest.raises(RunError, match=message):
            rlft.sft(**job, max_steps=20, logging_steps=1, gradient_accumulation_steps=1)
        gc.collect()
    assert "Traceback" not in capsys.readouterr().err

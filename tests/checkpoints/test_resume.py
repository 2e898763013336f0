"""A resumed run is the run that was never stopped."""

import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlft
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.errors import UserError
from tests.checkpoints.comparing import assert_close_run, assert_same_run, assert_same_weights, metrics
from tests.distributed.processes import run, train
from tests.tiny import save_model
from tests.trainer.runs import options, read_log, save_adapter, write_prompts

SIX = dict(max_steps=6, save_steps=3, lr_scheduler_type="cosine", adam_epsilon=1e-8, learning_rate=1e-3)
# A rollout lasts four steps, and the reference moves twice.
REUSED = dict(steps_per_generation=2, num_iterations=2, sync_ref_model=True, ref_model_sync_steps=2)
HELD_OUT = dict(split_dataset_ratio=0.1, num_generations_eval=2, eval_steps=1)


def as_killed_at_the_end(whole, copy):
    """The folder of a run that logged six steps, and died while saving the sixth."""
    shutil.copytree(whole, copy, symlinks=True)
    Path(copy, "checkpoint-6").rename(Path(copy, ".checkpoint-6.partial"))
    with Path(copy, "logging.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    return dict(output_dir=str(copy), resume_from_checkpoint="auto")


@pytest.mark.parametrize(
    "settings",
    [
        dict(logging_steps=2),
        dict(REUSED, **HELD_OUT),
        dict(REUSED, tuner_type="lora", kl_in_reward=True, dynamic_sample=True),
        dict(REUSED, torch_dtype="bfloat16"),
        dict(torch_dtype="float16", tuner_type="lora", steps_per_generation=2),
    ],
)
def test_six_steps_equal_three_plus_three(model_dir, tmp_path, settings):
    job = options(model_dir, tmp_path, **SIX | settings)
    whole = rlft.rlhf(**job)
    resumed = rlft.rlhf(**job | as_killed_at_the_end(whole.folder, tmp_path / "copy"))
    assert_same_run(resumed.folder, whole.folder)
    assert [(e.step, e.reward) for e in resumed.evaluations] == [(e.step, e.reward) for e in whole.evaluations]
    assert (resumed.folder / "best").readlink() == (whole.folder / "best").readlink()
    assert not list(resumed.folder.glob(".*partial"))


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_the_reference_stays_the_adapter_that_the_run_began_with(model_dir, tmp_path, tuner):
    job = options(model_dir, tmp_path, **SIX, tuner_type=tuner, adapters=[save_adapter(model_dir, tmp_path / "old")])
    whole = rlft.rlhf(**job).folder
    elsewhere = dict(output_dir=tmp_path / "elsewhere", resume_from_checkpoint=whole / "checkpoint-3")
    resumed = rlft.rlhf(**job | elsewhere).folder
    assert_same_weights(resumed, whole)
    assert metrics(resumed) == metrics(whole)[3:]


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_run_goes_on_in_any_layout_on_any_number_of_ranks(model_dir, tmp_path, tuner):
    settings = SIX | REUSED | dict(adam_epsilon=1.0, learning_rate=0.1, per_device_train_batch_size=4, loss_type="bnpo")
    job = options(model_dir, tmp_path, **settings, tuner_type=tuner)
    whole = job["output_dir"]
    run(2, tmp_path, train, job | dict(fsdp=True))
    same, ddp, one = (job | as_killed_at_the_end(whole, tmp_path / name) for name in ("same", "ddp", "one"))
    run(2, tmp_path, train, same | dict(fsdp=True), ddp)
    assert "A step has 8 completions, as on 2 device(s)" in run(1, tmp_path, train, one)
    assert_same_run(same["output_dir"], whole)
    assert_close_run(ddp["output_dir"], whole)
    assert_close_run(one["output_dir"], whole)


def test_other_batch_options_that_give_the_same_batch_are_taken(model_dir, tmp_path):
    job = options(model_dir, tmp_path, per_device_train_batch_size=4, batch_devices=2)
    rlft.rlhf(**job)
    again = dict(batch_devices=None, gradient_accumulation_steps=2, resume_from_checkpoint="auto", max_steps=2)
    assert [line["step"] for line in read_log(rlft.rlhf(**job | again).folder)] == [1, 2]


def test_auto_starts_afresh_and_then_stays_in_its_version(model_dir, tmp_path):
    job = options(model_dir, tmp_path, add_version=True, resume_from_checkpoint="auto")
    folders = [rlft.rlhf(**job | dict(max_steps=steps)).folder for steps in (1, 2, 2)]
    assert folders == [*Path(job["output_dir"]).iterdir()] * 3
    assert [line["step"] for line in read_log(folders[0])] == [1, 2]


def test_going_back_sets_later_checkpoints_aside(model_dir, tmp_path):
    job = options(model_dir, tmp_path, max_steps=3, save_steps=1, report_to=["tensorboard"])
    folder = rlft.rlhf(**job).folder
    rlft.rlhf(**job | dict(resume_from_checkpoint=folder / "checkpoint-1", learning_rate=0.01, max_steps=2))
    (aside,) = folder.glob("superseded-*")
    assert sorted(path.name for path in aside.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert len(read_log(aside)) == 3 and (folder / "last").readlink().name == "checkpoint-2"
    assert [line["learning_rate"] for line in read_log(folder)] == [0.1, 0.01]
    assert [event.step for event in EventAccumulator(str(folder / "runs")).Reload().Scalars("reward")] == [1, 2]


@pytest.fixture(scope="module")
def finished(model_dir, tmp_path_factory):
    job = options(model_dir, tmp_path_factory.mktemp("finished"), tuner_type="lora", max_steps=2)
    return job | dict(resume_from_checkpoint=rlft.rlhf(**job).checkpoint, max_steps=3)


def test_all_conflicts_are_named_at_once(finished, tmp_path):
    other = dict(model=save_model(tmp_path), lora_rank=4, seed=1, beta=0, per_device_train_batch_size=16, temperature=1)
    with pytest.raises(UserError) as error:
        parse_job(RLHFArguments, finished | other)
    assert all(f"--{name} is" in str(error.value) for name in other)
    assert "--lora_rank is 4, and was 8" in str(error.value)


def test_a_change_that_is_allowed_is_named_too(finished):
    notices = []
    parse_job(RLHFArguments, finished | dict(learning_rate=0.5, logging_steps=9), notify=notices.append)
    assert [line.split()[0] for line in notices] == ["--max_steps", "--learning_rate"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(data_seed=7), "--data_seed is 7"),
        (dict(system="Be brief."), "--system is"),
        (dict(max_steps=1), "past the end"),
        (dict(resume_from_checkpoint="nowhere"), "no such folder"),
    ],
)
def test_what_cannot_be_resumed_is_refused(finished, settings, message):
    with pytest.raises(UserError, match=message):
        rlft.rlhf(**finished | settings)


def test_the_model_and_the_data_may_move_and_a_row_may_be_taken_out(model_dir, tmp_path, capsys):
    job = options(str(shutil.copytree(model_dir, tmp_path / "model")), tmp_path, resume_from_checkpoint="auto")
    rlft.rlhf(**job)
    job |= dict(model=(tmp_path / "model").rename(tmp_path / "moved"), dataset=write_prompts(tmp_path / "data"))
    rlft.rlhf(**job | dict(max_steps=2))
    assert "data has changed" not in capsys.readouterr().err
    write_prompts(tmp_path / "data", count=23)
    rlft.rlhf(**job | dict(max_steps=3))
    assert "data has changed" in capsys.readouterr().err

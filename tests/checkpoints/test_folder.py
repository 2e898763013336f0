"""What a run's folder and its checkpoints hold, and who may write there."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlft
from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.checkpoints.saved import checkpoints_in
from rlft.errors import UserError
from rlft.pipelines.prepare import prepare
from rlft.pipelines.rlhf import open_trainer
from rlft.run.folder import tidy
from rlft.run.outcome import Evaluation, best_of
from tests.checkpoints.comparing import tensors
from tests.trainer.runs import options, read_log, trainer_for

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_1_OPTIONS = dict(
    tuner_type="lora", lora_rank=1, target_modules=["k_proj"], num_generations=2, per_device_train_batch_size=2,
    num_iterations=2, sync_ref_model=True, split_dataset_ratio=0.05, max_steps=2, max_logprob_gap=100,
)  # fmt: skip


@given(
    st.sets(st.integers(1, 12), min_size=1), st.dictionaries(st.integers(0, 12), st.integers(0, 3)), st.integers(1, 4)
)
def test_the_last_and_the_best_outlive_the_limit(tmp_path_factory, steps, rewards, limit):
    folder = tmp_path_factory.mktemp("run")
    for step in steps:
        (folder / f"checkpoint-{step}").mkdir()
    chosen = best_of(folder, [Evaluation(step, {"eval_reward": reward}) for step, reward in rewards.items()])
    tidy(folder, chosen and chosen.step, limit)
    last, best = (int((folder / name).resolve(strict=True).name.split("-")[1]) for name in ("last", "best"))
    assert last == max(steps)
    assert all(rewards[best] >= rewards[step] for step in steps & rewards.keys()) and (best in rewards or best == last)
    kept = set(checkpoints_in(folder))
    assert len(kept) == max(min(limit, len(steps)), len({last, best}))
    assert max(steps - kept, default=0) < min(kept - {best}, default=99)


def test_the_best_checkpoint_survives_a_resume_and_the_limit(model_dir, tmp_path):
    def peaks_at_two(completions, trainer_state, **_):
        return [i % 2 - abs(trainer_state.global_step - 2) for i in range(len(completions))]

    settings = dict(reward_funcs=[peaks_at_two], split_dataset_ratio=0.1, save_steps=1, save_total_limit=1)
    for steps in (3, 5):
        result = rlft.rlhf(**options(model_dir, tmp_path, **settings, max_steps=steps, resume_from_checkpoint="auto"))
    assert list(checkpoints_in(result.folder)) == [2, 5] and (result.folder / "best").readlink().name == "checkpoint-2"
    assert [evaluation.step for evaluation in result.evaluations] == [0, 1, 2, 3, 4, 5]


def test_weights_alone_start_a_run_but_resume_none(model_dir, tmp_path):
    job = options(model_dir, tmp_path, save_only_model=True)
    checkpoint = rlft.rlhf(**job).checkpoint
    assert not (checkpoint / "state").exists()
    with pytest.raises(UserError, match=r"only weights.* --model"):
        rlft.rlhf(**job, resume_from_checkpoint="auto")
    assert rlft.rlhf(**options(checkpoint, tmp_path / "next")).checkpoint.exists()


def test_two_runs_cannot_share_a_folder(model_dir, tmp_path):
    job = options(model_dir, tmp_path, resume_from_checkpoint="auto")
    with trainer_for(job), pytest.raises(UserError, match="Another run is using"):
        rlft.rlhf(**job)
    assert rlft.rlhf(**job).checkpoint.exists()


def test_resuming_never_writes_into_another_run(model_dir, tmp_path):
    first, second = (options(model_dir, tmp_path / name) for name in "ab")
    checkpoint = rlft.rlhf(**first).checkpoint
    rlft.rlhf(**second)
    with pytest.raises(UserError, match="already holds"):
        rlft.rlhf(**second, resume_from_checkpoint=checkpoint)


@pytest.fixture(scope="module")
def two_steps(model_dir, tmp_path_factory):
    job = options(model_dir, tmp_path_factory.mktemp("two"), max_steps=2, save_steps=1, num_iterations=3)
    rlft.rlhf(**job)
    return job


@pytest.fixture
def copied(two_steps, tmp_path):
    """As `cp -rL` would, with folders in place of the links."""
    folder = shutil.copytree(two_steps["output_dir"], tmp_path / "run")
    return two_steps | dict(output_dir=folder, resume_from_checkpoint="auto"), folder / "checkpoint-2"


def test_auto_never_goes_back_behind_a_checkpoint_that_came_while_it_started(copied):
    job, checkpoint = copied
    unpublished = checkpoint.rename(checkpoint.with_name("unpublished"))
    with prepare(parse_job(RLHFArguments, job)) as starting:
        unpublished.rename(checkpoint)  # the pre-empted run's last save
        with pytest.raises(UserError, match="while this one was starting"):
            open_trainer(starting).__enter__()
    assert checkpoint.exists() and len(read_log(checkpoint.parent)) == 2


def test_a_checkpoint_that_cannot_be_deleted_ends_no_run(copied, tmp_path):
    job, checkpoint = copied
    archived = checkpoint.with_name("checkpoint-1").rename(tmp_path / "archived")
    checkpoint.with_name("checkpoint-1").symlink_to(archived)
    for steps in (2, 3):
        assert rlft.rlhf(**job | dict(max_steps=steps, save_total_limit=1)).checkpoint.exists()
    assert (archived / "model.safetensors").exists()


def test_a_run_leaves_the_users_own_args_json_alone(model_dir, tmp_path):
    (tmp_path / "args.json").write_text("{}")
    with pytest.raises(UserError, match="would overwrite"):
        rlft.rlhf(**options(model_dir, tmp_path, output_dir=tmp_path))
    assert (tmp_path / "args.json").read_text() == "{}"


def test_a_checkpoint_holds_only_data(copied):
    assert {path.suffix for path in copied[1].rglob("*") if path.is_file()} == {".json", ".safetensors", ".jinja"}


@pytest.mark.parametrize("file", ["model.safetensors", "state/tensors.safetensors", "checkpoint.json", "args.json"])
def test_auto_passes_over_a_checkpoint_that_is_not_whole(copied, file, capsys):
    job, checkpoint = copied
    os.truncate(checkpoint / file, 9)
    with pytest.raises(UserError, match=file.split("/")[-1]):
        rlft.rlhf(**job | dict(resume_from_checkpoint=checkpoint))
    assert [line["step"] for line in read_log(rlft.rlhf(**job).folder)] == [1, 2]
    assert "Resumes: step 1" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["state/tensors.safetensors", "state/rollout.safetensors"])
def test_a_damaged_file_is_a_plain_error(copied, file):
    job, checkpoint = copied
    with (checkpoint / file).open("r+b") as damaged:
        damaged.write(b"\xff" * 20)
    with pytest.raises(UserError, match="damaged"):
        rlft.rlhf(**job)
    assert len(read_log(checkpoint.parent)) == 2


def test_a_later_format_is_refused(copied):
    job, checkpoint = copied
    (checkpoint / "checkpoint.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="Upgrade"):
        rlft.rlhf(**job)


def test_format_1_still_resumes(model_dir, tmp_path):
    """The folder was written by the first release, without its tokenizer. Never write it again."""
    state, progress = tensors(FORMAT_1 / "state"), json.loads((FORMAT_1 / "state" / "progress.json").read_text())
    with trainer_for(options(model_dir, tmp_path, **FORMAT_1_OPTIONS, resume_from_checkpoint=FORMAT_1)) as trainer:
        assert (trainer.run.step, trainer.source.position, len(trainer.run.progress.evaluations)) == (1, 1, 2)
        assert [row.advantage for row in trainer.buffer] == progress["advantages"]
        trainer.run.checkpoints.save(trainer.run.progress, resumable=True)
        written = tensors(tmp_path / "run" / "checkpoint-1" / "state")
        torch.testing.assert_close({name: written[name] for name in state}, state, rtol=0, atol=0)
        trainer.train()
    assert read_log(tmp_path / "run")[0]["grad_norm"] > 0

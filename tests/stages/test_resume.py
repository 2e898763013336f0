"""However a stage ends, it can go on, and ends with the weights of a run that was left alone."""

import itertools
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch

import rlft
from rlft.checkpoints.resuming import resume_source
from rlft.checkpoints.saved import checkpoints_in
from rlft.errors import RunError, UserError
from rlft.trainer.loop import Trainer
from rlft.trainer.preference import TRLAdapter
from rlft_cli.app import read_job
from tests.checkpoints.comparing import assert_same_weights, metrics, tensors
from tests.distributed import processes
from tests.stages.jobs import LINEAR
from tests.trainer.runs import checksum, read_log, relative_error, save_adapter

AUTO = dict(resume_from_checkpoint="auto")
EXACT = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums are not repeatable bit for bit")


@pytest.fixture
def job(options):
    """An epoch has two steps, of which the second is short."""
    batch = dict(per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=5, learning_rate=1e-3)
    logs = dict(val_dataset=options["dataset"] + "#3", eval_steps=2, logging_steps=2, add_version=False)
    return options | batch | logs | dict(lr_scheduler_type="cosine", warmup_steps=1)


def disturb(patch, hook, step, event):
    """Something happens in the first call of a hook, once `step` steps are done."""
    owner = TRLAdapter if hook.startswith("on_") else Trainer
    method, calls = getattr(owner, hook), itertools.count()

    def disturbed(self, *arguments, **keywords):
        if self.run.step == step and not next(calls):
            if isinstance(event, Exception):
                raise event
            os.kill(os.getpid(), event)
        return method(self, *arguments, **keywords)

    patch.setattr(owner, hook, disturbed)


@EXACT
@pytest.mark.parametrize(
    ("method", "more", "hook", "step", "event", "error", "saved"),
    [
        ("sft", dict(torch_dtype="bfloat16"), "take", 3, signal.SIGTERM, SystemExit, 3),
        ("sft", dict(tuner_type="lora"), "evaluate", 2, signal.SIGINT, KeyboardInterrupt, 2),
        ("dpo", dict(torch_dtype="bfloat16"), "on_pre_optimizer_step", 2, signal.SIGTERM, SystemExit, 3),
        ("dpo", dict(tuner_type="lora"), "on_prediction_step", 2, signal.SIGINT, KeyboardInterrupt, 2),
        ("kto", dict(save_only_model=True), "on_substep_end", 2, signal.SIGHUP, SystemExit, 2),
        ("rm", dict(tuner_type="lora"), "on_step_begin", 1, torch.OutOfMemoryError(), RunError, 1),
    ],
)
def test_a_stopped_stage_loses_no_step(train, job, tmp_path, capsys, method, more, hook, step, event, error, saved):
    job |= more | (
        dict(adapters=save_adapter(job["model"], tmp_path / "adapter"))
        if method == "dpo" and "tuner_type" in more
        else {}
    )
    whole = train(method, **job | dict(output_dir=tmp_path / "whole", save_only_model=False))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        disturb(patch, hook, step, event)
        train(method, **job)
    assert list(checkpoints_in(Path(job["output_dir"]))) == [saved]
    _, name, *words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert resume_source(read_job(name, words)).step == saved

    for _ in "resumed", "finished already":
        result = train(method, **job | AUTO | dict(save_only_model=False))
        assert_same_weights(result.folder, whole.folder)
        assert metrics(result.folder) == metrics(whole.folder)
        assert (result.checkpoint.name, list(result.evaluations)) == ("checkpoint-5", [0, 2, 4, 5])


def stop_one_rank(job):
    if os.environ["RANK"] == "1":
        disturb(pytest.MonkeyPatch(), "on_pre_optimizer_step", 1, signal.SIGTERM)
    with pytest.raises(SystemExit):
        rlft.rlhf(rlhf_type="dpo", **job)


@EXACT
def test_two_ranks_stay_together_over_a_save_and_a_signal_and_one_process_goes_on(train, job, tmp_path):
    """In half precision, since the first rank then saves other tensors than it trains."""
    job |= LINEAR | dict(torch_dtype="bfloat16", max_steps=3, save_steps=1, val_dataset=None, eval_steps=None)
    processes.run(2, tmp_path, stop_one_rank, job | dict(per_device_train_batch_size=1, ddp_timeout=60))
    job |= dict(per_device_train_batch_size=2)
    assert list(checkpoints_in(Path(job["output_dir"]))) == [1, 2]
    runs = train("dpo", **job | AUTO), train("dpo", **job | dict(output_dir=tmp_path / "whole"))
    assert relative_error(*(tensors(run.checkpoint / "state", "exp_avg/") for run in runs)) < 0.03


def test_what_cannot_change_is_named(train, job):
    train("sft", **job | dict(max_steps=2))
    for method, changes, message in [
        ("dpo", {}, "trained by sft, so dpo cannot resume it"),
        ("grpo", dict(reward_funcs=[checksum], num_generations=2), "trained by sft, so grpo cannot"),
        ("sft", dict(gradient_accumulation_steps=1), "steps of 6 rows.*--gradient_accumulation_steps is 1, and was 2"),
        ("sft", dict(data_seed=1), "--data_seed is 1, and was 42"),
        ("sft", dict(tuner_type="lora"), "--tuner_type is 'lora', and was 'full'"),
        ("sft", dict(max_steps=1), "past the end"),
    ]:
        with pytest.raises(UserError, match=message):
            train(method, **job | AUTO | changes)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(train, job, method):
    with pytest.raises(RunError, match="not finite in 3 steps"):
        train(method, **job | dict(learning_rate=1e30, warmup_steps=0, save_steps=1, logging_steps=1))
    run = Path(job["output_dir"])
    assert [bool(line.get("grad_norm")) for line in read_log(run) if "epoch" in line] == [True, False, False]
    torch.testing.assert_close(tensors(run / "last" / "state"), tensors(run / "checkpoint-1" / "state"), rtol=0, atol=0)

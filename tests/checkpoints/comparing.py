"""Compare what two runs saved and logged."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.trainer.runs import checksum, read_log, relative_error


def tensors(folder, prefix=""):
    found = {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}
    return {name: value for name, value in found.items() if name.startswith(prefix)}


def metrics(run):
    """The log without its clocks."""
    skipped = ("time", "memory")
    return [{k: v for k, v in line.items() if not any(word in k for word in skipped)} for line in read_log(run)]


def assert_same_weights(actual, expected):
    """The last checkpoints of two runs, bit for bit, with the optimizer's state."""
    for part in ("last", "last/state"):
        assert tensors(Path(expected, part))
        torch.testing.assert_close(tensors(Path(actual, part)), tensors(Path(expected, part)), rtol=0, atol=0)


def assert_same_run(actual, expected):
    assert_same_weights(actual, expected)
    assert metrics(actual) == metrics(expected)
    assert read_log(actual, "completions.jsonl") == read_log(expected, "completions.jsonl")


def assert_close_run(actual, expected, tolerance=1e-5):
    """AdamW's first moment is a sum of the steps' gradients, so it shows an error that the weights would hide."""
    for part, prefix in (("last/state", "exp_avg/"), ("last/state", "master/"), ("last", "")):
        pair = (tensors(Path(run, part), prefix) for run in (actual, expected))
        assert relative_error(*pair) < tolerance, (actual, part, prefix)
    for own, other in zip(metrics(actual), metrics(expected), strict=True):
        assert own == pytest.approx(other, rel=10 * tolerance, abs=tolerance), (own, other)


def second_step_in_two_layouts(job, one, other):
    """Two jobs whose second steps have the same rows, although in half precision two layouts sample differently."""
    job = job | dict(max_steps=2, save_steps=1, num_iterations=2, learning_rate=1e-3)
    resumed = dict(output_dir=job["output_dir"] + "-other", resume_from_checkpoint=job["output_dir"] + "/checkpoint-1")
    return job | one, job | other | resumed


def assert_close_moments(job, other, tolerance):
    moments = [tensors(Path(each["output_dir"], "last", "state"), "exp_avg/") for each in (job, other)]
    assert {moment.dtype for side in moments for moment in side.values()} == {torch.float32}
    assert relative_error(*moments) < tolerance


@dataclass
class Mishap:
    """`checksum`, but for one event on one rank, once `step` steps are done."""

    event: str  # a signal's name, "error", "hang", or "nothing"
    step: int = 3
    rank: int = 0
    __name__ = "checksum"

    def __call__(self, completion_ids, trainer_state, **_):
        if trainer_state.global_step >= self.step and int(os.environ.get("RANK", 0)) == self.rank:
            if self.event == "error":
                raise KeyError("boom")
            if self.event == "hang":
                time.sleep(600)
            if self.event.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, self.event))
        return checksum(completion_ids)

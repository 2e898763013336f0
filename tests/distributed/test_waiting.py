"""--ddp_timeout is for a rank that hangs, and not for one that downloads or saves."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import rlft
from rlft.arguments.distributed import Layout
from rlft.backends.transformers import backend
from rlft.errors import CollectiveError
from rlft.pipelines import rlhf
from rlft.run.checkpoint import Checkpoints
from rlft.runtime import mesh as mesh_module
from rlft.runtime import watchdog
from rlft.runtime.mesh import Mesh
from tests.distributed.processes import run, started, statuses
from tests.trainer.runs import options

CPU, TIMEOUT = torch.device("cpu"), 2


def is_first():
    return os.environ["RANK"] == "0"


def slow_on_the_first_rank(function):
    def slow(*arguments, **keywords):
        time.sleep((TIMEOUT + 1) * is_first())
        return function(*arguments, **keywords)

    return slow


def train_slowly(job):
    for owner, name in [(rlhf, "prepare"), (backend, "load_model"), (Checkpoints, "_write")]:
        setattr(owner, name, slow_on_the_first_rank(getattr(owner, name)))
    rlft.rlhf(**job)


def test_slow_downloads_and_a_slow_save_are_waited_for(model_dir, tmp_path):
    """Under FSDP2 the other rank waits for the save inside a gather of the weights."""
    job = options(model_dir, tmp_path, ddp_timeout=TIMEOUT, fsdp=True, beta=0, per_device_train_batch_size=4)
    run(2, tmp_path, train_slowly, job)
    assert (tmp_path / "run" / "checkpoint-1").is_dir()


def hang_after_a_save():
    watchdog.GRACE_SECONDS = 1
    with Mesh.join(CPU, Layout(), TIMEOUT) as mesh:
        mesh.on_main(lambda: None)
        time.sleep(600 * is_first())
        mesh.heed_signals()


def die_in_a_save():
    with Mesh.join(CPU, Layout(), 3600) as mesh:
        mesh.on_main(lambda: os.kill(os.getpid(), signal.SIGKILL))


def freeze_in_a_download():
    Mesh.prepared(lambda: is_first() and os.kill(os.getpid(), signal.SIGSTOP), TIMEOUT)


@pytest.mark.parametrize("mishap", [die_in_a_save, freeze_in_a_download, hang_after_a_save])
def test_a_rank_that_is_not_healthy_is_still_given_up_on(tmp_path, mishap):
    with started(2, tmp_path / "output.txt", mishap) as processes:
        assert statuses(processes[1:], 60) == [1]
    assert "--resume_from_checkpoint auto" in (tmp_path / "output.txt").read_text()


def test_nccls_cause_is_kept():
    report = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
    with pytest.raises(CollectiveError, match="out of memory") as caught, mesh_module._reaching_the_others():
        raise dist.DistBackendError(f"{report}\nException raised from create at NCCLUtils.cpp:94\nframe #0: c10")
    assert "frame #0" not in str(caught.value)

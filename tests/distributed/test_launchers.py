"""The command under real launchers."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from rlft.checkpoints.saved import checkpoints_in
from rlft_cli.app import main
from tests.checkpoints.comparing import assert_close_run
from tests.distributed.processes import DEADLINE, free_port, is_alive, run, train, wait_for
from tests.trainer.runs import options, read_log

REWARD = """
import os, time, zlib

def checksum(completion_ids, trainer_state, **_):
    if "HANG" in os.environ and trainer_state.global_step == 2:
        open(os.environ["HANG"], "a").close()
        time.sleep(600)
    return [zlib.crc32(str(list(ids)).encode()) % 100 / 100 for ids in completion_ids]
"""


def recipe_and_expected_run(model_dir, folder, **settings):
    (folder / "reward.py").write_text(REWARD)
    job = options(model_dir, folder, max_steps=3, reward_funcs=[f"{folder}/reward.py:checksum"])
    (folder / "recipe.json").write_text(json.dumps(job | dict(per_device_train_batch_size=4, **settings)))
    run(1, folder, train, job | dict(output_dir=folder / "alone", reward_workers=0))
    return folder / "recipe.json", folder / "alone"


@contextmanager
def launched(words, log, **variables):
    with log.open("w") as output:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
        process = subprocess.Popen([sys.executable, "-m", *words], env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()  # its ranks notice
        process.wait()


def test_two_launchers_as_two_nodes_take_the_steps_of_one_process(model_dir, tmp_path):
    recipe, expected = recipe_and_expected_run(model_dir, tmp_path, deepspeed="zero3")
    cluster = dict(NNODES="2", NPROC_PER_NODE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    logs = [tmp_path / f"node-{node}.txt" for node in range(2)]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(launched(["rlft_cli", "rlhf", recipe], log, **cluster, NODE_RANK=str(node)))
            for node, log in enumerate(logs)
        ]
        assert [node.wait(DEADLINE) for node in nodes] == [0, 0], [log.read_text() for log in logs]
    assert "Layout:  FSDP2, for --deepspeed zero3" in logs[0].read_text()
    assert_close_run(tmp_path / "run", expected)


def test_sigterm_to_plain_torchrun_saves_and_prints_a_command_that_resumes(model_dir, tmp_path):
    recipe, expected = recipe_and_expected_run(model_dir, tmp_path)
    words = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "rlft_cli"]
    log, hanging = tmp_path / "output.txt", tmp_path / "hanging"
    with launched([*words, "rlhf", recipe], log, HANG=str(hanging)) as launcher:
        wait_for(lambda: hanging.exists() or launcher.poll())
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGTERM)
        launcher.wait(DEADLINE)
    assert len(family) == 4 and not any(map(is_alive, family))  # two ranks, each with its reward's worker
    assert list(checkpoints_in(tmp_path / "run")) == [2] and len(read_log(tmp_path / "run")) == 2

    (command,) = (shlex.split(line) for line in log.read_text().splitlines() if "--resume_from_checkpoint" in line)
    assert command[:3] == ["CUDA_VISIBLE_DEVICES=", "NPROC_PER_NODE=2", "rlft"] and Path(command[-1]).is_dir()
    run(1, tmp_path, main, command[3:])
    assert_close_run(tmp_path / "run", expected)

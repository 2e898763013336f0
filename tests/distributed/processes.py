"""Real processes that start in milliseconds, because they are forked from one that has imported everything."""

import multiprocessing
import os
import socket
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from transformers.utils.logging import disable_progress_bar

import rlft

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.distributed.preload"])
DEADLINE = 200


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        return listener.getsockname()[1]


def sharing_a_gpu(rank):
    """Each rank poses as a machine of its own, so NCCL lets them share a GPU and talk over loopback."""
    nccl = dict(NET="Socket", SOCKET_IFNAME="lo", SOCKET_FAMILY="AF_INET", IB_DISABLE=1, RAS_ENABLE=0, MAX_CTAS=2)
    return {f"NCCL_{name}": str(value) for name, value in (nccl | dict(HOSTID=rank)).items()} | {"LOCAL_RANK": "0"}


def _enter(variables, log, function, arguments):
    os.environ.update(variables)
    with Path(log).open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    disable_progress_bar()
    function(*arguments)


@contextmanager
def started(ranks, log, function, *arguments, gpu=False):
    """Call `function` in each of `ranks` processes, with the variables that torchrun sets."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    if gpu and ranks > 1:
        variables = [own | sharing_a_gpu(rank) for rank, own in enumerate(variables)]
    context = multiprocessing.get_context("spawn") if gpu else CONTEXT
    processes = [context.Process(target=_enter, args=(own, log, function, arguments)) for own in variables]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()


def statuses(processes, seconds=DEADLINE):
    """None for one that is still running."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


def run(ranks, folder, function, *arguments, status=0, gpu=False):
    """Returns what the processes printed."""
    log = Path(folder, f"output-{time.monotonic_ns()}.txt")
    with started(ranks, log, function, *arguments, gpu=gpu) as processes:
        assert statuses(processes) == [status] * ranks, log.read_text()
    return log.read_text()


def train(*jobs):
    for job in jobs:
        rlft.rlhf(**job)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)

"""Two NCCL ranks on one GPU. Each poses as a machine of its own, so they talk over loopback."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from rlft.arguments.distributed import Layout
from rlft.runtime.mesh import Mesh
from tests.distributed.processes import free_port, sharing_a_gpu

pytestmark = pytest.mark.gpu
TIMEOUT = 8


def sum_on_a_full_gpu_and_wait_for_a_save():
    device = torch.device("cuda", 0)
    torch.zeros(1, device=device)
    Mesh.prepared(lambda: None, 120)
    with Mesh.join(device, Layout(), TIMEOUT) as mesh:
        gradients, hoard = [torch.ones(size, device=device) for size in (1, 2**10, 2**17, 2**24)], []
        mesh.heed_signals()
        for size in (2**30, 2**25, 2**21) if mesh.is_main else ():
            try:
                while True:
                    hoard.append(torch.empty(size, dtype=torch.uint8, device=device))
            except torch.OutOfMemoryError:
                pass
        mesh.heed_signals()
        assert torch.cuda.mem_get_info()[0] < 2**25
        assert all(mesh.sum(gradient)[-1].item() == 2 for gradient in gradients)
        mesh.heed_signals()
        hoard.clear()
        torch.cuda.empty_cache()

        def save():
            time.sleep((TIMEOUT + 2) * mesh.is_main)
            dist.all_reduce(gradients[0])
            return gradients[0].item()

        assert mesh.together(save, stoppable=False) == 4


def test_nccl_needs_no_memory_at_the_first_sum_and_waits_for_a_save():
    shared = os.environ | dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    code = "from tests.distributed.test_nccl import sum_on_a_full_gpu_and_wait_for_a_save as rank; rank()"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], env=shared | dict(RANK=rank) | sharing_a_gpu(rank))
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

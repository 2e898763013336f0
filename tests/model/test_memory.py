"""What is free on a GPU, and what offloading takes on the host."""

import re
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from rlft.arguments.distributed import Layout
from rlft.engines.parking import parked
from rlft.model import pinning
from rlft.model.memory import GIB, free_bytes
from rlft.model.sharding import local, shard
from rlft.runtime.mesh import Mesh
from tests.engines import sync
from tests.servers.helpers import ROUNDING, gap, policy_and_engine, save_wide_model
from tests.tiny import make_model

GPU = torch.device("cuda", 0)
UNEVEN = dict(intermediate_size=33_000, num_hidden_layers=4)  # its large weights are just over a power of two


@pytest.mark.parametrize(("share", "expected"), [(1.0, 64), (0.9, 9)])
def test_a_sleeping_engines_memory_is_free(monkeypatch, share, expected):
    """The trainer holds 16 GiB of 80, and torch still counts the engine's 47. It enforces a share by that count."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    for counter in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, counter, lambda _: 63 * GIB)
    assert free_bytes(GPU) == expected * GIB


def test_a_block_is_used_again_only_when_no_tensor_views_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch._C.TensorBase.pin_memory)  # vLLM on a CPU replaces it
    monkeypatch.setattr(pinning, "_spare", defaultdict(list))
    monkeypatch.setattr(pinning, "_new_block", lambda size: np.zeros(size, dtype="uint8"))
    with pinning.ExactPinning():
        part = torch.arange(6.0).view(2, 3).pin_memory()[1]
        address = part.untyped_storage().data_ptr()
        assert part.tolist() == [3, 4, 5] and part.untyped_storage().nbytes() == 24
        other = torch.empty(24, dtype=torch.uint8, device="cpu", pin_memory=True)
        assert other.data_ptr() != address
        del part
        assert torch.empty(24, dtype=torch.uint8, pin_memory=True).data_ptr() == address


def shared_host_bytes():
    """Pinned memory, torch's too, is mapped as shared."""
    return 1024 * int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.gpu
def test_parking_takes_the_tensors_size_once():
    tensors = [torch.ones(33 * 2**20 + i, dtype=torch.uint8, device=GPU) for i in range(8)]
    before = shared_host_bytes()
    for _ in range(2):
        with parked(tensors):
            assert shared_host_bytes() - before == pytest.approx(8 * 33 * 2**20, rel=0.05)
    assert all(tensor.all() for tensor in tensors)


@pytest.mark.gpu
def test_offloaded_shards_take_their_own_size():
    model, layout = make_model(**UNEVEN), Layout(sharded=True, offload=True)
    with Mesh.join(GPU, layout, 60):
        shard(make_model(), layout, GPU)  # loads the libraries
        before = shared_host_bytes()
        shard(model, layout, GPU)
        assert shared_host_bytes() - before == pytest.approx(4 * model.num_parameters(), rel=0.1)
        assert all(local(weight).is_pinned() for weight in model.parameters())


def sleep_with_most_of_the_gpu(model_dir):
    total = torch.cuda.mem_get_info()[1]
    model, engine = policy_and_engine(model_dir, sleep_level=1, vllm_gpu_memory_utilization=0.6)
    with closing(engine):
        sync(engine)
        assert gap(model, engine) < ROUNDING
        free = free_bytes(GPU)
        print(f"{free=:,} of {total=:,}, while torch counts {torch.cuda.memory_allocated():,} as allocated")
        assert torch.cuda.memory_allocated() > 0.5 * total and free > 0.9 * total
        torch.ones(int(0.97 * free), dtype=torch.uint8, device=GPU)
        assert gap(model, engine) < ROUNDING
        rounded_up = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
        assert rounded_up < model.num_parameters() * model.dtype.itemsize / 2 < shared_host_bytes()


@pytest.mark.gpu
@pytest.mark.vllm
def test_sleeping_vllm_leaves_its_memory_to_the_update_and_pins_no_more_than_its_weights(tmp_path):
    """vLLM allows one sleeping engine per process."""
    folder = save_wide_model(tmp_path, intermediate_size=33_024, num_hidden_layers=4)
    code = f"from tests.model.test_memory import sleep_with_most_of_the_gpu as check; check({folder!r})"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)

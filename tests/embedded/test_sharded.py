import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.engine import Sampling
from rlft.runtime.mesh import Mesh
from tests.distributed.processes import run
from tests.embedded.helpers import STOPS, ids, make_requests, with_lora
from tests.engines import generate
from tests.tiny import make_model, make_tokenizer


def sample_on_rank(store):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh, requests = init_device_mesh("cpu", (2,)), make_requests()
    sampling = Sampling(max_tokens=8, stop_token_ids=STOPS)
    for model, name in (
        (make_model("qwen2"), "paged"),
        (with_lora(make_model()), "paged"),
        (make_model("lfm2"), "cached"),
    ):
        expected = ids(generate(EmbeddedEngine(model, make_tokenizer()), requests, sampling))
        root = model.get_base_model() if hasattr(model, "peft_config") else model
        for module in (*root.model.layers, root):
            fully_shard(module, mesh=mesh)
        engine = EmbeddedEngine(model, make_tokenizer(), Mesh(rank=rank, size=2))
        for cut in (0, 8):  # a rank without requests, then very uneven ranks
            mine = slice(cut) if rank == 0 else slice(cut, None)
            assert ids(generate(engine, requests[mine], sampling)) == expected[mine]
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        assert engine.decoder_name == name
        model(input_ids=torch.tensor([[4, 5]])).logits.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    dist.destroy_process_group()


def test_two_fsdp_ranks_sample_what_one_process_does(tmp_path):
    run(2, tmp_path, sample_on_rank, tmp_path / "store")

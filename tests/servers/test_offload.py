import copy

import pytest
import torch

from rlft.arguments.engine import EngineArguments
from rlft.engines.parking import parked
from rlft.trainer.offload import offloaded
from tests.tiny import make_model

pytestmark = pytest.mark.gpu


def test_a_parked_model_frees_its_memory_and_keeps_its_tie():
    model = make_model("qwen2").cuda()
    before, allocated = copy.deepcopy(model.state_dict()), torch.cuda.memory_allocated()
    with pytest.raises(KeyboardInterrupt), parked(model.parameters()):
        assert allocated - torch.cuda.memory_allocated() >= 4 * model.num_parameters()
        raise KeyboardInterrupt
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offloading_the_optimizer_leaves_the_weights_readable(dtype):
    layer = torch.nn.Linear(64, 64, bias=False, device="cuda", dtype=dtype)
    master = layer.weight.detach().float()
    master.grad = torch.ones_like(master)
    optimizer = torch.optim.AdamW([master], fused=True)
    optimizer.step()
    before = copy.deepcopy(optimizer.state[master])
    with offloaded(EngineArguments(use_vllm=True, offload_optimizer=True), layer, optimizer):
        assert optimizer.state[master]["exp_avg"].untyped_storage().nbytes() == 0
        assert (master.untyped_storage().nbytes() == 0) == (dtype != torch.float32)
        assert layer.weight.untyped_storage().nbytes() > 0
    torch.testing.assert_close(optimizer.state[master], before, rtol=0, atol=0)

import copy

import pytest
import torch

from rlft.arguments.optimization import OptimizationArguments
from rlft.backends.transformers.optimizer import Optimizer
from rlft.backends.transformers.state import ModelWeights
from rlft.engines.parking import parked
from rlft.runtime.mesh import Mesh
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
    model = make_model(dtype=dtype).cuda()
    optimizer = Optimizer(model.parameters(), OptimizationArguments(), Mesh(model.device), dtype)
    optimizer.zero_grad()
    optimizer.gradient += 1
    optimizer.step(0.1, 1.0)
    weights, state = ModelWeights(model, optimizer).resident()
    before = copy.deepcopy(state)
    with parked(state, keep=weights):
        for kind, weight, values in optimizer.tensors():
            assert bool(values.untyped_storage().nbytes()) == (kind == "master" and dtype == torch.float32)
            assert weight.untyped_storage().nbytes() > 0
    torch.testing.assert_close(state, before, rtol=0, atol=0)

import pytest
import torch

from rlft.loss import Head
from rlft.model.loading import find_device
from rlft.trainer.supervised import cross_entropy


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("spread", [1, 100], ids=["plain", "overflowing"])
def test_the_head_counts_the_targets_that_are_the_likeliest_token(backend, learns, spread):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(size, 32, device=find_device()) for size in (150, 300))
    best = (hidden @ weight.T).topk(2).indices
    targets = best[:, 0].where(torch.arange(150, device=hidden.device) % 3 > 0, best[:, 1])
    with torch.set_grad_enabled(learns):
        output = cross_entropy((hidden * spread).requires_grad_(), Head(weight, backend=backend), targets, 1.0)
    assert output.metrics["mean_token_accuracy"] == 100

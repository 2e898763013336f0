"""Make room on the GPU while a colocated engine samples."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from rlft.arguments.engine import EngineArguments
from rlft.engines.parking import parked


def offloaded(args: EngineArguments, model: nn.Module, optimizer: torch.optim.Optimizer) -> AbstractContextManager:
    """With `offload_optimizer`, the moments and master weights are on the host inside this block.

    The engine sees to `offload_model` itself, because it reads the model when it wakes.
    """
    if args.mode != "colocate" or not args.offload_optimizer:
        return parked([])
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    moments = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return parked(masters + moments, keep=model.parameters())  # an fp32 weight is its own master

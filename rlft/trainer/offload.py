"""Make room on the GPU while a colocated engine samples."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlft.arguments.engine import EngineArguments


@contextmanager
def offloaded(args: EngineArguments, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside this block, the tensors that `offload_model` and `offload_optimizer` name must not be read."""
    tensors: list[Tensor] = []
    if args.mode == "colocate" and args.offload_model:
        tensors += model.parameters()
    if args.mode == "colocate" and args.offload_optimizer:
        weights = set(model.parameters())
        tensors += [master for group in optimizer.param_groups for master in group["params"] if master not in weights]
        tensors += [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    with parked([tensor for tensor in map(_local, tensors) if not tensor.is_cpu]):
        yield


@contextmanager
def parked(tensors: list[Tensor]) -> Iterator[None]:
    """Free these tensors' memory for a while, keeping their values on the host.

    Only storages shrink and grow, so ties, views, and the references that DDP and FSDP2 hold all stay valid.
    """
    storages = {storage.data_ptr(): storage for storage in map(Tensor.untyped_storage, tensors) if storage.resizable()}
    copies = []
    try:
        for storage in storages.values():
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda).untyped_storage()
            copies.append((storage, copy.copy_(storage)))
            storage.resize_(0)
        yield
    finally:
        for storage, copy in copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor

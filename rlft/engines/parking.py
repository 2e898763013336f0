"""Lend tensors' GPU memory to an engine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from rlft.model.pinning import pinned


@contextmanager
def parked(tensors: Iterable[Tensor], keep: Iterable[Tensor] = ()) -> Iterator[None]:
    """Hold these tensors' values on the host, except those that share memory with `keep`. Do not read them meanwhile.

    Only storages shrink and grow, so ties, views and every reference to the tensors stay valid.
    """
    kept, copies = gpu_storages(keep), []
    try:
        for address, storage in gpu_storages(tensors).items():
            if address not in kept:
                copy = pinned([storage.nbytes()], torch.uint8).untyped_storage()
                copies.append((storage, copy.copy_(storage)))
                storage.resize_(0)
        yield
    finally:
        for storage, copy in copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def gpu_storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """The distinct blocks of GPU memory that this process holds for the tensors, by address."""
    shards = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return {shard.untyped_storage().data_ptr(): shard.untyped_storage() for shard in shards if not shard.is_cpu}

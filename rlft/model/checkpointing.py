"""Keep fewer activations for the backward pass, at the price of time."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlft.model.families import family_of
from rlft.model.overrides import Override
from rlft.model.transformers_private import decoder_layers

TILE_TOKENS = 8192
BLOCK_BYTES = 2**26  # torch rounds pinned memory up to a power of two, and reuses it by size
SPARE_HOST_BYTES = 2**31

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Checkpointing(IntEnum):
    OFF = 0
    ON = 1  # a layer keeps only its input
    OFFLOADED = 2  # it keeps that in host memory, and its MLP runs a tile of tokens at a time


def checkpointed_layers(model: PreTrainedModel, checkpointing: Checkpointing) -> Iterator[Override]:
    """transformers' own switch works only in train mode, which would turn dropout on."""
    offloads = checkpointing == Checkpointing.OFFLOADED
    if offloads:
        yield from tiled_mlps(model)
    for layer in decoder_layers(model) if checkpointing else ():
        yield layer, "forward", partial(_offloaded if offloads else _recomputed, layer.forward)


def tiled_mlps(model: PreTrainedModel) -> Iterator[Override]:
    """And experts. An unknown family's may mix tokens, and peft's adapter on experts lasts for only one call."""
    for name, module in model.get_decoder().named_modules() if family_of(model).packs else ():
        if hasattr(module, "down_proj") and not name.endswith("base_layer"):
            yield module, "forward", partial(_in_tiles, module.forward)


def _in_tiles(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Each of the `inputs` is [..., tokens, width]."""
    tiles = zip(*(each.split(TILE_TOKENS, -2) for each in inputs), strict=True)
    return torch.cat([_recomputed(forward, *tile) for tile in tiles], -2)


def _offloaded(forward: Callable, *inputs: Any, **options: Any) -> Any:
    with saved_tensors_hooks(_to_host, lambda restore: restore()):
        return _recomputed(forward, *inputs, **options)


def _to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """The copies queue with the kernels: beside a long sample's attention they take little time."""
    if psutil.virtual_memory().available < tensor.nbytes + SPARE_HOST_BYTES:  # or the system would kill the run
        raise torch.OutOfMemoryError("The host has no room for offloaded activations.")
    size, shape, dtype, device = BLOCK_BYTES // tensor.itemsize, tensor.shape, tensor.dtype, tensor.device
    blocks = [block.to("cpu", non_blocking=True, copy=True) for block in tensor.detach().flatten().split(size)]

    def restore() -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device=device)
        for part, block in zip(whole.flatten().split(size), blocks, strict=True):
            part.copy_(block, non_blocking=True)
        return whole

    return restore

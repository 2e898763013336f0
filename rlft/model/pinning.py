"""Pinned host memory of exactly the size that is asked for. torch would round each tensor up to a power of two."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Blocks that no tensor uses, by size. Pinning is slow, and every step offloads the same sizes.
_spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Uninitialised. Its memory is used again once it is dropped, so copies into it must have finished by then."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    block = _spare[size].pop() if _spare[size] else _new_block(size)
    loan = block.view()  # lives as long as the tensor's storage
    weakref.finalize(loan, _spare[size].append, block)
    return torch.from_numpy(loan).view(dtype).view(shape)


def _new_block(size: int) -> np.ndarray:
    block = np.frombuffer(mmap.mmap(-1, size), dtype=np.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, size, 0))
    return block


class ExactPinning(TorchFunctionMode):
    """Inside this block, FSDP2's and vLLM's offloading take their host memory from `pinned`."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.pin_memory:
            return pinned(args[0].shape, args[0].dtype).copy_(args[0])
        if func is torch.empty and kwargs.get("pin_memory"):
            on_meta: dict[str, Any] = kwargs | {"pin_memory": False, "device": "meta"}
            like = torch.empty(*args, **on_meta)
            return pinned(like.shape, like.dtype)
        return func(*args, **kwargs)

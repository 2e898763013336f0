"""Host memory that holds one whole update, so that an engine never loads part of one.

It is an anonymous file: the kernel frees it with its last user, and the size of /dev/shm does not limit it.
"""

import math
import mmap
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from rlft.engines.server.protocol import Handle, Slot, TensorTable

ALIGNMENT, VERSION_BYTES = 256, 32


def new_version() -> str:
    return secrets.token_hex(VERSION_BYTES // 2)


def table_of(tensors: Iterable[tuple[str, Tensor]], adapter: bool) -> TensorTable:
    slots = (Slot(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for name, tensor in tensors)
    return TensorTable(tuple(slots), adapter)


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def slot_bytes(slot: Slot) -> int:
    return math.prod(slot.shape) * getattr(torch, slot.dtype).itemsize


def staged_bytes(table: TensorTable) -> int:
    """Each tensor, padded, and then the version."""
    return sum(padded(slot_bytes(slot)) for slot in table.slots) + VERSION_BYTES


class Staging:
    def __init__(self, handle: Handle, pin: bool = False) -> None:
        """Map the memory. Raises OSError if it is on another machine, in another container or another user's."""
        path = Path(f"/proc/{handle.pid:d}/fd/{handle.descriptor:d}")
        if not str(path.readlink()).startswith(f"/memfd:rlft-{handle.token}"):
            raise FileNotFoundError(path)
        with path.open("r+b") as file:
            self.memory = mmap.mmap(file.fileno(), staged_bytes(handle.table))
        self.handle, self.tensors = handle, {}
        self._bytes, self._owned, self._pinned = torch.frombuffer(self.memory, dtype=torch.uint8), False, pin
        start = 0
        for slot in handle.table.slots:
            part = self._bytes[start : start + slot_bytes(slot)]
            self.tensors[slot.name] = part.view(getattr(torch, slot.dtype)).view(slot.shape)
            start += padded(len(part))
        if pin:  # copies to and from a GPU then run at the speed of the bus
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), len(self.memory), 0))

    @classmethod
    def create(cls, table: TensorTable) -> Self:
        token = secrets.token_hex(16)
        descriptor = os.memfd_create(f"rlft-{token}")
        os.ftruncate(descriptor, staged_bytes(table))
        staging = cls(Handle(token, os.getpid(), descriptor, table))
        staging._owned = True
        return staging

    @property
    def version(self) -> str:
        return self.memory[-VERSION_BYTES:].decode("latin-1")

    def write(self, name: str, tensor: Tensor) -> None:
        self.tensors[name].copy_(tensor, non_blocking=self._pinned)

    def finish(self, version: str) -> None:
        if self._pinned:
            torch.cuda.synchronize()
        self.memory[-VERSION_BYTES:] = version.encode()

    def close(self) -> None:
        if self._pinned:
            torch.cuda.synchronize()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr()))
        if self._owned:
            os.close(self.handle.descriptor)
        # The mapping goes with its last tensor.
        del self.memory, self._bytes, self.tensors

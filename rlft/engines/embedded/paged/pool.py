"""The pages of all the layers that cache alike. A page's number means the same place in each layer's tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

NO_PAGE = 0  # never handed out, so idle rows may write there


class PagePool:
    """Hands out page numbers without limit. Its tensors follow in `resize`."""

    window: int | None = None

    def __init__(self, page_tokens: int, device: torch.device) -> None:
        self.page_tokens, self.device = page_tokens, device
        self.tensors: list[Tensor] = []  # [pages, ...] each
        self.page_bytes = self.capacity = 0
        self.users = [1]  # of each page
        self.free: list[int] = []

    def add(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """Give every page one more part, and return its place in `tensors`."""
        self.tensors.append(torch.empty(0, *shape, dtype=dtype, device=self.device))
        self.page_bytes += math.prod(shape) * dtype.itemsize
        return len(self.tensors) - 1

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_visible(self, position: int) -> int:
        """The first of a context's pages that the token at this position reads."""
        return max(position + 1 - self.window, 0) // self.page_tokens if self.window else 0

    def bytes_after(self, taken: int = 0) -> int:
        return max(self.capacity, len(self.users) + max(taken - len(self.free), 0)) * self.page_bytes

    def take(self) -> int:
        if not self.free:
            self.free.append(len(self.users))
            self.users.append(0)
        page = self.free.pop()
        self.users[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        for page in filter(None, pages):
            self.users[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        for page in filter(None, pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.free.append(page)

    def resize(self, capacity: int) -> None:
        """One tensor at a time, so that growing takes little more memory than having grown."""
        for index, old in enumerate(self.tensors):
            # Zeros, because attention reads whole pages, and no mask can hide a NaN.
            self.tensors[index] = old.new_zeros(capacity, *old.shape[1:])
            self.tensors[index][: len(old)] = old
        self.capacity = capacity

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        for tensor in self.tensors:
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    dtype: torch.dtype


class AttentionPool(PagePool):
    """A layer's page is [2 * key heads, tokens, head size], keys before values."""

    def __init__(self, heads: Heads, window: int | None, page_tokens: int, device: torch.device) -> None:
        super().__init__(page_tokens, device)
        self.heads, self.window = heads, window

    def add_layer(self) -> int:
        return self.add((2 * self.heads.keys, self.page_tokens, self.heads.size), self.heads.dtype)


class StatePool(PagePool):
    """A recurrent state is a page that never fills. Unlike keys, it cannot go back to an earlier token."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(2**30, device)

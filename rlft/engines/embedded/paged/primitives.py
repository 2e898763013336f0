"""What every model on the paged cache needs, in plain torch or as kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rlft.engines.embedded import sampler
from rlft.engines.embedded.paged import attention


@dataclass(frozen=True)
class Primitives:
    attend: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, Tensor]]
    page_tokens: int
    are_kernels: bool


PLAIN = Primitives(attention.attend, sampler.sample, page_tokens=16, are_kernels=False)

"""The Triton kernels of a training pass. Import them late: Triton is only installed on Linux."""

from collections.abc import Callable

from torch import Tensor

SumOf = Callable[[Tensor], Tensor | None]  # the fp32 tensor that collects a weight's gradient, if it has one now

# mypy: allow-untyped-defs
"""What the kernels share. A decoding step is hundreds of short ones, so the gaps between them count."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rlft.hardware import gpu_generation


@cache
def overlap(device: torch.device) -> dict[str, bool]:
    """Launch options that, from Hopper on, start a kernel while the one before it still runs."""
    supported = gpu_generation(device) >= 9
    return {"OVERLAP": supported, "launch_pdl": supported}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Until it calls this, a kernel launched with `overlap` may only read what no kernel of the step writes."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@cache
def shared_memory(device: torch.device) -> int:
    """The most bytes that one program can have."""
    if device.type != "cuda":
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@triton.jit
def sum_parts(pointers, mask, stride, PARTS: tl.constexpr):
    """Finish a product that was split over its inner dimension."""
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1

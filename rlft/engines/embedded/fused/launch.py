"""A decoding step is hundreds of kernels of a few microseconds each. These helpers close the gaps between them."""

from collections.abc import Callable
from functools import cache
from typing import Any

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


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `step` once, which compiles its kernels, and return a function that repeats it with a single launch."""
    step()
    if device.type != "cuda":
        return step
    stream, anchor = _workspace(device)
    return _record(step, stream, anchor.pool()).replay


@cache
def _workspace(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one small memory pool alive. A new pool for each graph would never be reused."""
    stream = torch.cuda.Stream(device)
    return stream, _record(lambda: torch.zeros(1, device=device), stream, torch.cuda.graph_pool_handle())


def _record(step: Callable[[], object], stream: torch.cuda.Stream, pool: Any) -> torch.cuda.CUDAGraph:
    # Not torch.cuda.graph, which waits for the device and empties the trainer's allocator cache.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # rewards may use the GPU from other threads
        try:
            step()
        finally:
            graph.capture_end()
    return graph

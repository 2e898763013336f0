"""CUDA graphs, which launch the hundreds of kernels of a decoding step at once."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from rlft.engines.embedded.paged.batch import IDLE, PagedBatch

logger = logging.getLogger(__name__)


class Recorder:
    """Records one model's steps. It outlasts the graphs, to remember what need not be tried again."""

    def __init__(self) -> None:
        self.can_record: bool | None = None
        self._compiled: set[int] = set()  # batch sizes

    def record(self, step: Callable[[PagedBatch], None], batch: PagedBatch) -> Callable[[], None]:
        """A function that takes a step on what the batch's tensors then hold."""
        if len(batch.tokens) not in self._compiled:  # a kernel cannot be loaded while a graph is recorded
            step(idle := replace(batch, positions=torch.full_like(batch.positions, IDLE)))
            self._compiled.add(len(batch.tokens))
            if self.can_record is None:
                self.can_record = not _waits_for_device(partial(step, idle))
                if not self.can_record:
                    logger.warning("Sampling will be slower: this model's layers cannot run in a CUDA graph.")
        if not self.can_record:
            return partial(step, batch)
        stream, anchor = _workspace(batch.tokens.device)
        return _record(partial(step, batch), stream, anchor.pool()).replay


def _waits_for_device(step: Callable[[], None]) -> bool:
    """Such as a loop over the experts that were chosen. Trying to record that would leave the allocator broken."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(each.message) for each in caught)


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

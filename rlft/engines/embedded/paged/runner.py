"""The device's side of the scheduler: prefill, and runs of decoding steps that do not need the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.generation import Generation, Progress
from rlft.engines.embedded.paged.batch import IDLE, PagedBatch, TokenSpan, upload
from rlft.engines.embedded.paged.cache import Context
from rlft.engines.embedded.paged.graphs import Recorder
from rlft.engines.embedded.paged.pool import PagePool
from rlft.engines.embedded.paged.primitives import Primitives

STEPS = {"cuda": 16, "cpu": 1}  # between two looks from the host
PREFILL_TOKENS, FEWEST_PREFILL_TOKENS = 8192, 256  # in one call
MOST_RECORDED_ROWS = 1024  # a larger step hides its launches, and its graph would keep much memory during the update


class PagedModel(Protocol):
    forward: Forward
    pools: list[PagePool]
    vocab: int
    primitives: Primitives
    joins_weights: bool

    def prepare(self, length: int) -> None:
        """Get ready for positions below this, outside any graph."""

    def __call__(self, batch: PagedBatch, logits: Tensor | None = None) -> None:
        """Read the batch into the pools. In decoding, also write fp32 `logits` [tokens, vocab]."""


class Runner:
    """Activations and logits take up to a quarter of `budget`, on top of the cache."""

    def __init__(self, model: PagedModel, budget: int, recorder: Recorder) -> None:
        forward = model.forward
        self.model, self.device, self.vocab = model, forward.device, model.vocab
        self.sample, self.uses_kernels = model.primitives.sample, model.primitives.are_kernels
        self.recorder = recorder if self.uses_kernels and self.device.type == "cuda" and not forward.sharded else None
        self.steps = 1 if forward.sharded else STEPS[self.device.type]
        row_bytes = 12 * self.vocab if self.uses_kernels else forward.logit_bytes
        self.most_rows = max(budget // 4 // (row_bytes + forward.token_bytes), 1)
        self.prefill_tokens = min(max(budget // 8 // forward.token_bytes, FEWEST_PREFILL_TOKENS), PREFILL_TOKENS)
        self._logits = torch.empty(0, self.vocab, dtype=torch.float32, device=self.device)
        self._width = 0  # of the page tables
        self._graphs: dict[int, tuple[PagedBatch, Callable[[], None]]] = {}  # by size
        self._recorded_for: tuple[int, ...] = ()
        self._rows: dict[Context, int] = {}  # of the last batch
        self._last: PagedBatch | None = None
        self._is_stop = lru_cache(1)(partial(_membership, self.vocab, self.device))

    def copy(self, copies: dict[PagePool, dict[int, int]]) -> None:
        for pool, sources in copies.items():
            pool.copy(*upload(np.array([list(sources), list(sources.values())]), self.device, torch.long))

    def prefill(self, spans: Sequence[TokenSpan]) -> None:
        for chunk in _chunks(spans, self.prefill_tokens):
            self.model(self._batch(chunk, decodes=False, length=0))

    def decode(self, going: Sequence[tuple[Generation, Context]]) -> Callable[[], Progress]:
        """Launch the next steps, and return a function that waits for their tokens."""
        generations, count = [each for each, _ in going], len(going)
        steps = min(self.steps, max(each.limit - 1 - context.length for each, context in going))
        uniforms = np.zeros((steps, count, 2), np.float32)
        for row, (each, context) in enumerate(going):
            own = each.uniforms(context.length + 1, steps)
            uniforms[: len(own), row] = own
        ends = upload(np.array([each.limit - 1 for each in generations]), self.device)
        spans = [TokenSpan(context, context.length, each.token_ids[-1:]) for each, context in going]
        batch = self._carry_over(self._batch(spans, True, max(each.limit for each in generations)), spans)
        self._last, step = self._step_for(batch)
        sampling, results = generations[0].sampling, []
        tokens, positions = self._last.tokens[:count], self._last.positions[:count]
        is_stop = self._is_stop(sampling.stop_token_ids)
        for numbers in upload(uniforms, self.device, torch.float32):
            step()
            results.append(self.sample(self._logits[:count], numbers, sampling))
            tokens.copy_(sampled := results[-1][0])
            positions.add_(1).masked_fill_(is_stop[sampled] | (positions >= ends), IDLE)
        on_host = [torch.stack(column, 1).to("cpu", non_blocking=True) for column in zip(*results, strict=True)]
        copied = torch.get_device_module(self.device).Event()
        copied.record()

        def wait() -> Progress:
            copied.synchronize()
            return list(zip(generations, on_host[0].tolist(), on_host[1].tolist(), strict=True))

        return wait

    def _batch(self, spans: Sequence[TokenSpan], decodes: bool, length: int) -> PagedBatch:
        """For kernels the tables only ever widen, and at once to the `length` that the samples may reach."""
        width = max(len(pages) for span in spans for pages in span.context.pages.values())
        if self.uses_kernels:
            page_tokens = self.model.primitives.page_tokens
            wanted = max(width, -(-length // page_tokens), 16)
            if wanted > self._width:
                self._width = 1 << (wanted - 1).bit_length()
                self.model.prepare(self._width * page_tokens)
            width = self._width
        return PagedBatch.of(spans, decodes, width, self.uses_kernels)

    def _carry_over(self, batch: PagedBatch, spans: Sequence[TokenSpan]) -> PagedBatch:
        """Only the device knows the last token of a sample that was in the last batch, and whether it has stopped."""
        pairs = [(row, self._rows[span.context]) for row, span in enumerate(spans) if span.context in self._rows]
        self._rows = {span.context: row for row, span in enumerate(spans)}
        if pairs and self._last:
            rows, last_rows = upload(np.array(pairs).T, self.device, torch.long)
            batch.tokens[rows], batch.positions[rows] = self._last.tokens[last_rows], self._last.positions[last_rows]
        return batch

    def _step_for(self, batch: PagedBatch) -> tuple[PagedBatch, Callable[[], None]]:
        """A step, and the batch that it reads, which holds this one's values."""
        size = len(batch.tokens)
        if size > len(self._logits):
            self._logits = self._logits.new_empty(size, self.vocab)
        step = partial(self.model, logits=self._logits[:size])
        if not self.recorder or size > MOST_RECORDED_ROWS:
            return batch, partial(step, batch)
        addresses = (self._width, len(self._logits), *(pool.capacity for pool in self.model.pools))
        if addresses != self._recorded_for:
            self._graphs, self._recorded_for = {}, addresses
        if size in self._graphs:
            for recorded, new in zip(self._graphs[size][0].tensors(), batch.tensors(), strict=True):
                recorded.copy_(new)
        else:
            self._graphs[size] = batch, self.recorder.record(step, batch)
        return self._graphs[size]


def _chunks(spans: Sequence[TokenSpan], size: int) -> Iterator[list[TokenSpan]]:
    """The same tokens in the same order, at most `size` at a time."""
    chunk, room = [], size
    for context, start, token_ids in spans:
        while token_ids:
            chunk.append(TokenSpan(context, start, piece := token_ids[:room]))
            start, token_ids, room = start + len(piece), token_ids[room:], room - len(piece)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def _membership(vocab: int, device: torch.device, token_ids: tuple[int, ...]) -> Tensor:
    is_member = np.zeros(vocab, bool)
    is_member[[token for token in token_ids if 0 <= token < vocab]] = True
    return upload(is_member, device, torch.bool)

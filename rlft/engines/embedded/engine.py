"""The embedded engine: it keeps the requests under way, and gives them to a decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from peft import PeftModel
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.engines.embedded.choice import MEMORY_SHARE, DecoderName, Decoders
from rlft.engines.embedded.forward import OUT_OF_MEMORY, Forward
from rlft.engines.embedded.generation import Decoder, Generation, advance
from rlft.engines.engine import Completion, Engine, Request, Sampling
from rlft.errors import CollectiveError, RunError
from rlft.model.attention import SDPA_KERNELS
from rlft.model.overrides import overridden
from rlft.runtime.mesh import Mesh

SMALLEST_SHARE = 2**-20  # of free memory, at which decoders take one sample at a time
# There a step finishes all its requests, so that batches, and with them roundings, do not depend on timing.
REPEATABLE_DEVICES = ("cpu",)


class EmbeddedEngine(Engine):
    """Samples from the live training model. It never writes to the weights, and keeps no cache or copy while asleep.

    Requests that are unfinished when it falls asleep keep their tokens, which the next weights read again.
    """

    overlaps_update = False

    def __init__(
        self, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, mesh: Mesh | None = None
    ) -> None:
        super().__init__(mesh or Mesh())
        self.model, self.tokenizer = model, tokenizer
        self.decoder_name: DecoderName = "plain"  # since it last woke
        self._unpaged_name: DecoderName = "plain"  # for samples whose RoPE may change on the way
        self._decoders = Decoders(tokenizer)
        self._active: dict[DecoderName, Decoder] = {}  # at most one, since each takes all the memory
        self._unfinished: dict[tuple[Sampling, bool], list[Generation]] = {}  # those that can run together

    @contextmanager
    def awake(self) -> Iterator[None]:
        live = Forward(self.model)
        with torch.no_grad(), sdpa_kernel(SDPA_KERNELS):
            self._forward = live.merged()
            self.decoder_name = self._decoders.choose(self._forward, live)
            if live.rope_reach:
                self._unpaged_name = self._decoders.choose(self._forward, live, may_page=False)
            live.finish()
        self.lockstep, self._share = bool(self._forward.sharded), MEMORY_SHARE
        try:
            yield
        finally:
            self._active.clear()
            del self._forward

    @torch.no_grad()
    def step(self, new: list[Request]) -> list[tuple[Request, Completion]]:
        forward, finished = self._forward, list[Generation]()
        for each in map(Generation, new):
            rope_changes = each.limit - 1 > (forward.rope_reach or each.limit)
            self._unfinished.setdefault((replace(each.sampling, max_tokens=0), rope_changes), []).append(each)
        try:
            with overridden(forward.faster_linears()), sdpa_kernel(SDPA_KERNELS):
                while self._unfinished:
                    finished += self._advance_first()
                    if not self.lockstep and forward.device.type not in REPEATABLE_DEVICES:
                        break
        except RunError as error:
            if not isinstance(error, CollectiveError):
                forward.finish()  # the other ranks decode on, and only then learn of it
            raise
        forward.finish()
        return [(each.request, each.completion()) for each in finished]

    def _advance_first(self) -> list[Generation]:
        """Work on the first generation and those that can run with it. Returns any that have finished."""
        kind, together = next(iter(self._unfinished.items()))
        name = self._unpaged_name if kind[1] else self.decoder_name
        try:
            if name not in self._active:
                self._active.clear()
                self._active[name] = self._decoders.make(name, self._forward, self._share)
            advance(self._active[name], together, self.tokenizer)
        except torch.OutOfMemoryError as error:
            if self._share < SMALLEST_SHARE:
                raise RunError(OUT_OF_MEMORY) from error
            self._active.clear()
            self._share /= 2
        self._unfinished[kind] = [each for each in together if not each.finish_reason]
        if not self._unfinished[kind]:
            del self._unfinished[kind]
        return [each for each in together if each.finish_reason]

"""The embedded engine: chooses the fastest decoder that agrees with the model's own forward."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from peft import PeftModel
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.data.sample import Prefix
from rlft.engines.embedded.batching import Decoder, generate
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.stock import CachedDecoder, PlainDecoder
from rlft.engines.engine import Completion, Engine, Request, Sampling
from rlft.errors import CollectiveError, RunError
from rlft.model.attention import SDPA_KERNELS
from rlft.model.memory import free_bytes
from rlft.model.overrides import overridden
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.8  # of what is free
# Mean log-prob gap to the plain forward that rounding can explain.
FULL_PRECISION_GAP, HALF_PRECISION_GAP = 0.01, 0.2

DecoderType = Callable[[Forward], Decoder]


class EmbeddedEngine(Engine):
    """Samples from the live training model. It never writes to the weights, and keeps no cache or copy while asleep."""

    def __init__(
        self, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, mesh: Mesh | None = None
    ) -> None:
        super().__init__(mesh or Mesh())
        self.model, self.tokenizer = model, tokenizer
        self.decoder_type: DecoderType | None = None  # since it last woke
        self._agrees: dict[DecoderType, bool] = {}

    @contextmanager
    def awake(self) -> Iterator[None]:
        live = Forward(self.model)
        with torch.no_grad(), sdpa_kernel(SDPA_KERNELS):
            merged = live.merged()
            self.decoder_type = self._choose(merged, live)
            live.finish()
            self._forward, self._decoder, self.lockstep = merged, self.decoder_type(merged), bool(merged.sharded)
        try:
            yield
        finally:
            del self._forward, self._decoder

    @torch.no_grad()
    def step(self, new: list[Request]) -> Iterator[tuple[Request, Completion]]:
        alike: dict[Sampling, list[Request]] = defaultdict(list)
        for request in new:
            alike[replace(request.sampling, max_tokens=0)].append(request)
        try:
            for requests in alike.values():
                yield from zip(requests, self._generate(self._decoder, self._forward, requests), strict=True)
        except RunError as error:
            if not isinstance(error, CollectiveError):
                self._forward.finish()  # the other ranks decode on, and only then learn of it
            raise
        self._forward.finish()

    def _generate(self, decoder: Decoder, forward: Forward, requests: Sequence[Request]) -> list[Completion]:
        budget = int(MEMORY_SHARE * free_bytes(forward.device))
        with overridden(forward.faster_linears()), sdpa_kernel(SDPA_KERNELS):
            return generate(decoder, requests, self.tokenizer, budget)

    def _choose(self, merged: Forward, live: Forward) -> DecoderType:
        for candidate in _candidates(merged):
            if candidate not in self._agrees:
                problem = self._check(candidate, merged, live)
                self._agrees[candidate] = problem is None
                if problem:
                    logger.warning("Sampling will be slower: %s fails on this model (%s).", candidate.__name__, problem)
            if self._agrees[candidate]:
                return candidate
        return PlainDecoder

    def _check(self, decoder_type: DecoderType, merged: Forward, live: Forward) -> str | None:
        """Sample a few tokens for uneven and shared prompts, and say what differs from the plain forward."""
        rng, sampling = random.Random(0), Sampling(max_tokens=4)
        short, long = (tuple(rng.choices(range(live.config.vocab_size), k=length)) for length in (3, 20))
        requests = [Request(Prefix.of(prompt), seed, sampling) for seed, prompt in enumerate([short, short, long])]
        try:
            completions = self._generate(decoder_type(merged), merged, requests)
        except Exception as error:  # a model can refuse a cache, and a GPU a kernel, in any way
            return f"{type(error).__name__}: {error}"
        gaps = []
        for request, completion in zip(requests, completions, strict=True):
            logits = live.plain([*request.prefix.token_ids, *completion.token_ids[:-1]], last=sampling.max_tokens)
            expected = logits.float().log_softmax(-1)[range(sampling.max_tokens), completion.token_ids]
            gaps.append(expected.cpu() - torch.tensor(completion.logprobs))
        gap = torch.cat(gaps).abs().mean().item()
        limit = FULL_PRECISION_GAP if live.dtype == logits.dtype == torch.float32 else HALF_PRECISION_GAP
        return None if gap <= limit else f"its log-probs are off by {gap:.2g}"


def _candidates(forward: Forward) -> Iterator[DecoderType]:
    """Fastest first."""
    if forward.device.type == "cuda":
        from rlft.engines.embedded.fused.decoder import FusedDecoder  # Triton is not installed everywhere
        from rlft.engines.embedded.fused.model import is_supported

        if is_supported(forward):
            yield FusedDecoder
    yield CachedDecoder

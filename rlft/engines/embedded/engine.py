"""The embedded engine: chooses the fastest decoder that agrees with the model's own forward."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from peft import PeftModel
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.stock import CachedDecoder, PlainDecoder
from rlft.engines.embedded.wave import Decoder, generate
from rlft.engines.engine import Completion, Request, Sampling
from rlft.errors import CollectiveError, RunError
from rlft.model.attention import SDPA_KERNELS
from rlft.model.memory import free_bytes
from rlft.model.overrides import overridden

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.8  # of what is free
# Mean log-prob gap to the plain forward that rounding can explain.
FULL_PRECISION_GAP, HALF_PRECISION_GAP = 0.01, 0.2

DecoderType = Callable[[Forward], Decoder]


class EmbeddedEngine:
    """Samples from the live training model. It never writes to the weights, and keeps no cache or copy of them."""

    def __init__(self, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.decoder_type: DecoderType | None = None  # of the last call
        self._agrees: dict[DecoderType, bool] = {}

    def sync_weights(self) -> None:
        """Nothing to do: each `generate` reads the weights anew."""

    def close(self) -> None:
        """Nothing to do: each `generate` frees what it took."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        live = Forward(self.model)
        with sdpa_kernel(SDPA_KERNELS):
            merged = live.merged()
            self.decoder_type = self._choose(merged, live)
            try:
                completions = self._generate(self.decoder_type, merged, requests, sampling)
            except RunError as error:
                if not isinstance(error, CollectiveError):
                    live.finish()  # the other ranks decode on, and only then learn of it
                raise
            live.finish()
        return completions

    def _generate(
        self, decoder_type: DecoderType, forward: Forward, requests: Sequence[Request], sampling: Sampling
    ) -> list[Completion]:
        decoder = decoder_type(forward)
        budget = int(MEMORY_SHARE * free_bytes(forward.device))
        with overridden(forward.faster_linears()):
            return generate(decoder, requests, sampling, self.tokenizer, budget)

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
        requests = [Request(prompt, seed) for seed, prompt in enumerate([short, short, long])]
        try:
            completions = self._generate(decoder_type, merged, requests, sampling)
        except Exception as error:  # a model can refuse a cache, and a GPU a kernel, in any way
            return f"{type(error).__name__}: {error}"
        gaps = []
        for request, completion in zip(requests, completions, strict=True):
            logits = live.plain([*request.prompt_ids, *completion.token_ids[:-1]], last=sampling.max_tokens)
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

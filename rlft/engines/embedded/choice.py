"""Choose the fastest decoder that agrees with the model's own forward."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from transformers import PreTrainedTokenizerBase

from rlft.data.sample import Prefix
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.generation import Decoder, Generation, complete
from rlft.engines.embedded.paged.graphs import Recorder
from rlft.engines.embedded.paged.own_layers import CacheLayout, OwnLayers, can_page
from rlft.engines.embedded.paged.primitives import PLAIN
from rlft.engines.embedded.paged.runner import PagedModel, Runner
from rlft.engines.embedded.paged.scheduler import Scheduler
from rlft.engines.embedded.stock import CachedDecoder, PlainDecoder
from rlft.engines.engine import Request, Sampling
from rlft.errors import CollectiveError, RunError
from rlft.hardware import runs_triton
from rlft.model.lora import lora_layers
from rlft.model.memory import free_bytes

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.75  # of what is free, for the cache
# Mean log-prob gap to the plain forward that rounding can explain.
FULL_PRECISION_GAP, HALF_PRECISION_GAP = 0.01, 0.2

DecoderName = Literal["fused", "paged", "cached", "plain"]


@dataclass
class Decoders:
    """Makes one model's decoders. Each kind is checked once, when it is first considered."""

    tokenizer: PreTrainedTokenizerBase
    _agrees: dict[DecoderName, bool] = field(default_factory=dict)
    _recorders: dict[tuple[DecoderName, bool, bool], Recorder] = field(default_factory=lambda: defaultdict(Recorder))
    _layout: CacheLayout | None = None

    def choose(self, merged: Forward, live: Forward, may_page: bool = True) -> DecoderName:
        for name in _candidates(merged, may_page):
            if name not in self._agrees:
                problem = self._problem(name, merged, live)
                self._agrees[name] = problem is None
                if problem:
                    logger.warning("Sampling will be slower: the %s decoder fails on this model (%s).", name, problem)
            if self._agrees[name]:
                return name
        return "plain"

    def make(self, name: DecoderName, forward: Forward, share: float = MEMORY_SHARE) -> Decoder:
        model = self._paged_model(name, forward) if name in ("fused", "paged") else None  # its copies take memory too
        budget = int(share * free_bytes(forward.device))
        if model:
            # Free memory decides what is merged and joined, and with that which kernels a step needs.
            recorder = self._recorders[name, model.joins_weights, any(lora_layers(forward.model))]
            return Scheduler(Runner(model, budget, recorder), budget)
        return CachedDecoder(forward, budget) if name == "cached" else PlainDecoder(forward, budget)

    def _paged_model(self, name: DecoderName, forward: Forward) -> PagedModel:
        primitives = PLAIN
        if runs_triton(forward.device):
            from rlft.engines.embedded.fused.model import KERNELS, FusedModel

            if name == "fused":
                return FusedModel(forward)
            primitives = KERNELS
        self._layout = self._layout or CacheLayout.of(forward)
        return OwnLayers(forward, primitives, self._layout)

    def _problem(self, name: DecoderName, merged: Forward, live: Forward) -> str | None:
        """The fused decoder only serves families that it was tested on, so its failure is a fault, and is raised."""
        try:
            gap, limit = self._gap(self.make(name, merged), live)
        except Exception as error:  # a model can refuse a cache in any way
            if name == "fused" or isinstance(error, CollectiveError):
                raise
            return f"{type(error).__name__}: {error}"
        if name == "fused" and not gap <= 5 * limit:  # short of that, rounding may have flipped an expert's choice
            raise RunError(
                f"The fused decoder's log-probs are off by {gap:.2g} from those of {type(live.model).__name__}. "
                "If nothing has changed the model's layers, this is a bug in rlft. --use_vllm true avoids it."
            )
        return None if gap <= limit else f"its log-probs are off by {gap:.2g}"

    def _gap(self, decoder: Decoder, live: Forward) -> tuple[float, float]:
        """Sample a few tokens for uneven and shared prompts. Returns their gap to the plain forward, and its limit."""
        rng, sampling = random.Random(0), Sampling(max_tokens=4)
        short, long = (rng.choices(range(live.config.vocab_size), k=length) for length in (3, 20))
        requests = [Request(Prefix.of(prompt), seed, sampling) for seed, prompt in enumerate([short, short, long])]
        complete(decoder, generations := list(map(Generation, requests)), self.tokenizer)
        gaps = []
        for each in generations:
            logits = live.plain(each.token_ids[:-1], last=sampling.max_tokens)
            expected = logits.float().log_softmax(-1)[range(sampling.max_tokens), each.completion().token_ids]
            gaps.append(expected.cpu() - torch.tensor(each.logprobs))
        limit = FULL_PRECISION_GAP if live.dtype == logits.dtype == torch.float32 else HALF_PRECISION_GAP
        return torch.cat(gaps).abs().mean().item(), limit


def _candidates(forward: Forward, may_page: bool) -> Iterator[DecoderName]:
    """Fastest first."""
    if may_page and runs_triton(forward.device):
        from rlft.engines.embedded.fused.model import is_supported  # Triton is not installed everywhere

        if is_supported(forward):
            yield "fused"
    if may_page and can_page(forward):
        yield "paged"
    yield "cached"

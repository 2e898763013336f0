"""The embedded engine: chooses the fastest decoder that agrees with the model's own forward."""

import logging
import random
from collections.abc import Callable, Sequence

import torch
from peft import PeftModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.rollout.embedded.forward import Forward, free_memory
from rlft.rollout.embedded.stock import CachedDecoder, PlainDecoder
from rlft.rollout.embedded.wave import Decoder, generate
from rlft.rollout.engine import Completion, Request, Sampling

logger = logging.getLogger(__name__)

# Not cuDNN's, which plans again for each new length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MEMORY_SHARE = 0.8  # of what is free
# Mean log-prob gap to the plain forward that rounding can explain.
FULL_PRECISION_GAP, HALF_PRECISION_GAP = 0.01, 0.2

DecoderType = Callable[[Forward], Decoder]


class EmbeddedEngine:
    """Samples from the live training model. It never writes to the weights, and holds no memory between calls."""

    def __init__(self, model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.decoder_type: DecoderType | None = None  # chosen on first use

    def sync_weights(self) -> None:
        """Nothing to do: each `generate` reads the weights anew."""

    def close(self) -> None:
        """Nothing to do: each `generate` frees what it took."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        forward = Forward(self.model)
        with sdpa_kernel(ATTENTION_BACKENDS):
            self.decoder_type = self.decoder_type or self._choose(forward)
            completions = self._generate(self.decoder_type, forward, requests, sampling)
            forward.finish()
        return completions

    def _generate(
        self, decoder_type: DecoderType, forward: Forward, requests: Sequence[Request], sampling: Sampling
    ) -> list[Completion]:
        decoder = decoder_type(forward)
        return generate(decoder, requests, sampling, self.tokenizer, int(MEMORY_SHARE * free_memory(forward.device)))

    def _choose(self, forward: Forward) -> DecoderType:
        for candidate in [CachedDecoder]:
            problem = self._check(candidate, forward)
            if problem is None:
                return candidate
            logger.warning("Sampling will be slower: %s does not suit this model (%s).", candidate.__name__, problem)
        return PlainDecoder

    def _check(self, decoder_type: DecoderType, forward: Forward) -> str | None:
        """Sample a few tokens for uneven and shared prompts, and say what differs from the plain forward."""
        rng, sampling = random.Random(0), Sampling(max_tokens=4)
        short, long = (tuple(rng.choices(range(forward.config.vocab_size), k=length)) for length in (3, 20))
        requests = [Request(prompt, seed) for seed, prompt in enumerate([short, short, long])]
        try:
            completions = self._generate(decoder_type, forward, requests, sampling)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code can refuse a cache or a mask in any way
            return f"{type(error).__name__}: {error}"
        gaps = []
        for request, completion in zip(requests, completions, strict=True):
            logits = forward.plain([*request.prompt_ids, *completion.token_ids[:-1]], last=sampling.max_tokens)
            expected = logits.float().log_softmax(-1)[range(sampling.max_tokens), completion.token_ids]
            gaps.append(expected.cpu() - torch.tensor(completion.logprobs))
        gap = torch.cat(gaps).abs().mean().item()
        limit = FULL_PRECISION_GAP if forward.dtype == logits.dtype == torch.float32 else HALF_PRECISION_GAP
        return None if gap <= limit else f"its log-probs are off by {gap:.2g}"

"""Decoders that call the model's own forward, and so serve any causal LM."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlft.rollout.embedded.forward import Forward
from rlft.rollout.embedded.sampler import sample
from rlft.rollout.embedded.wave import Batch, Wave


class CachedDecoder:
    """One left-padded prefill of the distinct prompts, then a token per call on the model's own cache."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward.merged()

    def memory(self, wave: Wave) -> int:
        length = wave.longest_prompt + wave.sampling.max_tokens
        prefill = _pass_bytes(self.forward, len(wave.prompts), wave.longest_prompt)
        return prefill + wave.rows * (length * _cache_bytes(self.forward) + _logit_bytes(self.forward))

    def start(self, wave: Wave) -> Batch:
        return _CachedBatch(self.forward, wave)


class _CachedBatch:
    def __init__(self, forward: Forward, wave: Wave) -> None:
        self.forward, self.sampling = forward, wave.sampling
        self.cache_name = "cache_params" if "cache_params" in forward.parameters else "past_key_values"
        self.cache: Any = None
        self.tokens: Tensor
        prompts = [torch.tensor(prompt) for prompt in wave.prompts]
        ids, self.mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(forward.device)
            for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        self.logits = self._read(ids)
        self._select(torch.tensor(wave.prompt_of_row, device=forward.device))
        self.uniforms = wave.uniforms(forward.device)

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        if position:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
            self.logits = self._read(self.tokens[:, None])
        self.tokens, logprobs = sample(self.logits, self.uniforms[:, position], self.sampling)
        return self.tokens[:, None], logprobs[:, None]

    def keep(self, rows: Tensor) -> None:
        rows = rows.to(self.forward.device)
        self._select(rows)
        self.tokens, self.uniforms = self.tokens[rows], self.uniforms[rows]

    def _select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask, self.logits = self.mask[rows], self.logits[rows]

    def _read(self, ids: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        # Purely recurrent models mask their input, not their past.
        mask = self.mask[:, -ids.shape[1] :] if self.cache_name == "cache_params" else self.mask
        cache = {self.cache_name: self.cache}
        output = self.forward(ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache)
        self.cache = output[self.cache_name]
        return output.logits[:, -1]


class PlainDecoder:
    """No cache and no padding: every token reads its whole row again. The reference, and the last resort."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def memory(self, wave: Wave) -> int:
        length = wave.longest_prompt + wave.sampling.max_tokens
        return _pass_bytes(self.forward, 1, length) + wave.rows * _logit_bytes(self.forward)

    def start(self, wave: Wave) -> Batch:
        return _PlainBatch(self.forward, wave)


class _PlainBatch:
    def __init__(self, forward: Forward, wave: Wave) -> None:
        self.forward, self.sampling = forward, wave.sampling
        self.rows = [list(wave.prompts[prompt]) for prompt in wave.prompt_of_row]
        self.uniforms = wave.uniforms(forward.device)

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        logits = torch.cat([self.forward.plain(row, last=1) for row in self.rows])
        tokens, logprobs = sample(logits, self.uniforms[:, position], self.sampling)
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.append(token)
        return tokens[:, None], logprobs[:, None]

    def keep(self, rows: Tensor) -> None:
        self.rows, self.uniforms = [self.rows[row] for row in rows], self.uniforms[rows]


def _cache_bytes(forward: Forward) -> int:
    """Per token, if every layer keeps keys and values; the copies that attention makes count as two more layers."""
    config = forward.config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * width * (config.num_hidden_layers * kv_heads + 2 * heads) * forward.dtype.itemsize


def _pass_bytes(forward: Forward, rows: int, length: int) -> int:
    """One layer's activations and its attention mask, or its attention scores where the model builds them."""
    config = forward.config
    scores = getattr(config, "num_attention_heads", 1) if config._attn_implementation == "eager" else 1
    return rows * length * (32 * config.hidden_size * forward.dtype.itemsize + 12 * scores * length)


def _logit_bytes(forward: Forward) -> int:
    """The sampler's fp32 copies of one row of logits, a sort's included."""
    return 40 * forward.config.vocab_size

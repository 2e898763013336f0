"""A wave on the fused model: a static cache, a CUDA graph per batch size, and bursts of tokens without the host."""

from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.fused.launch import capture
from rlft.engines.embedded.fused.model import FusedModel
from rlft.engines.embedded.fused.sampler import sample
from rlft.engines.embedded.wave import Batch, Wave

BURST = 16  # tokens between two looks from the host
MIN_BATCH = 16  # fewer rows are no faster
PREFILL_TOKENS = 16_384  # in one pass
IDLE = -(2**30)  # a position that stays negative however often it is advanced


class FusedDecoder:
    """Prompts go through the model's own forward, and every later token through `FusedModel`."""

    shortest_leg = 512

    def __init__(self, forward: Forward) -> None:
        self.forward, self.model = forward, FusedModel(forward)

    def memory(self, wave: Wave) -> int:
        forward, prompts = self.forward, min(len(wave.prompts), _prompts_per_pass(wave))
        prefill = forward.pass_bytes(prompts, wave.longest_prompt)
        cache = (_slots(wave) + prompts * wave.longest_prompt) * forward.cache_bytes
        return prefill + cache + _batch_size(wave.rows) * forward.logit_bytes

    def start(self, wave: Wave) -> Batch:
        return _FusedBatch(self.model, wave, self._prefill(wave))

    def _prefill(self, wave: Wave) -> list[Tensor]:
        """Each layer's cache, with the keys and values of the model's own forward for every prompt."""
        forward, count = self.forward, _prompts_per_pass(wave)
        layers = self.model.backbone.layers
        shape = (2 * forward.config.num_key_value_heads, layers[0].self_attn.head_dim)
        caches = [torch.empty(_slots(wave), *shape, dtype=forward.dtype, device=forward.device) for _ in layers]
        for first in range(0, len(wave.prompts), count):
            # Padding on the right needs no mask. A cache without a config keeps what is outside a window too.
            prompts = [torch.tensor(prompt) for prompt in wave.prompts[first : first + count]]
            ids = pad_sequence(prompts, batch_first=True).to(forward.device)
            past = forward(ids, use_cache=True, **{forward.cache_name: DynamicCache()})[forward.cache_name]
            for cache, layer in zip(caches, past.layers, strict=True):
                stored = cache[: _first_own_slot(wave)].view(-1, wave.longest_prompt, *shape).transpose(1, 2)
                stored[first : first + count, :, : ids.shape[1]] = torch.cat([layer.keys, layer.values], 1)
            del past  # before the next pass makes its own
        return caches


class _FusedBatch:
    """Unfinished rows come first in every buffer. Each starts by reading its prompt's last token into its own slots.

    Between two calls, `logits` holds each row's next distribution, or the device is at work on it.
    """

    def __init__(self, model: FusedModel, wave: Wave, caches: list[Tensor]) -> None:
        self.device, self.sampling, self.rows = caches[0].device, wave.sampling, wave.rows
        size, vocab = _batch_size(wave.rows), len(model.head.weight)
        last_tokens = [wave.prompts[prompt][-1] for prompt in wave.prompt_of_row]
        self.tokens = torch.tensor(last_tokens + [0] * (size - wave.rows), device=self.device)
        self.layout = torch.tensor(_layout(wave, size), dtype=torch.int32, device=self.device)
        self.logits = torch.empty(size, vocab, dtype=torch.float32, device=self.device)
        self.uniforms = wave.uniforms(self.device).transpose(0, 1).contiguous()
        self.is_stop = torch.zeros(vocab, dtype=torch.bool, device=self.device)
        self.is_stop[[token for token in wave.sampling.stop_token_ids if 0 <= token < vocab]] = True
        rotary = model.rotary(wave.longest_prompt + wave.sampling.max_tokens)
        self.step = partial(model.step, caches=caches, rotary=rotary)
        self.graphs: dict[int, Callable[[], None]] = {}
        self._graph(size)()

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        size = _batch_size(self.rows)
        replay, burst = self._graph(size), [self._sample(self.uniforms[position])]
        for uniforms in self.uniforms[position + 1 : position + BURST]:
            replay()
            burst.append(self._sample(uniforms))
        tokens, logprobs = (torch.stack(column, 1).to("cpu", non_blocking=True) for column in zip(*burst, strict=True))
        copied = torch.get_device_module(self.device).Event()
        copied.record()
        if position + BURST < self.sampling.max_tokens:
            self._graph(_batch_size(size // 2))  # captured while the device is busy with this burst
            replay()  # the next burst's first step, which keeps the device busy while the host looks
        copied.synchronize()
        return tokens, logprobs

    def keep(self, rows: Tensor) -> None:
        rows, self.rows = rows.to(self.device, non_blocking=True), len(rows)
        for buffer in self.tokens, self.layout, self.logits:
            buffer[: self.rows] = buffer[rows]
        self.layout[self.rows :, 0] = IDLE
        self.uniforms = self.uniforms[:, rows]

    def _sample(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        tokens, logprobs = sample(self.logits[: self.rows], uniforms, self.sampling)
        self.tokens[: self.rows] = tokens
        self.layout[: self.rows, 0].add_(1).masked_fill_(self.is_stop[tokens], IDLE)
        return tokens, logprobs

    def _graph(self, size: int) -> Callable[[], None]:
        """Capturing runs the next step early, which does no harm: a step only writes what it will write again."""
        if size not in self.graphs:
            step = partial(self.step, self.tokens[:size], self.layout[:size], logits=self.logits[None, :size])
            self.graphs[size] = capture(step, self.device)
        return self.graphs[size]


def _layout(wave: Wave, size: int) -> list[tuple[int, int, int, int]]:
    """See `attention`. The cache holds the prompts, `longest_prompt` slots apart, and then each row's own slots."""
    rows, first_own, longest = [], _first_own_slot(wave), wave.longest_prompt
    for row, prompt in enumerate(wave.prompt_of_row):
        shared = len(wave.prompts[prompt]) - 1
        rows.append((shared, shared, prompt * longest, first_own + row * wave.sampling.max_tokens))
    return rows + [(IDLE, 0, 0, 0)] * (size - wave.rows)


def _first_own_slot(wave: Wave) -> int:
    return len(wave.prompts) * wave.longest_prompt


def _slots(wave: Wave) -> int:
    return _first_own_slot(wave) + wave.rows * wave.sampling.max_tokens


def _prompts_per_pass(wave: Wave) -> int:
    return max(PREFILL_TOKENS // wave.longest_prompt, 1)


def _batch_size(rows: int) -> int:
    return max(triton.next_power_of_2(rows), MIN_BATCH)

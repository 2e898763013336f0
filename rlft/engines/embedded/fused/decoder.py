"""A batch on the fused model: a static cache, a CUDA graph per batch size, and runs of tokens without the host."""

from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from rlft.engines.embedded.batching import DecodeBatch, Decoding
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.fused.launch import capture
from rlft.engines.embedded.fused.model import FusedModel
from rlft.engines.embedded.fused.sampler import sample

STEPS_PER_SYNC = 16  # tokens between two looks from the host
MIN_BATCH = 16  # fewer rows are no faster
PREFILL_TOKENS = 16_384  # in one pass
IDLE = -(2**30)  # a position that stays negative however often it is advanced


class FusedDecoder:
    """Prompts go through the model's own forward, and every later token through `FusedModel`."""

    shortest_segment = 512

    def __init__(self, forward: Forward) -> None:
        self.forward, self.model = forward, FusedModel(forward)

    def memory(self, batch: DecodeBatch) -> int:
        forward, prompts = self.forward, min(len(batch.prompts), _prompts_per_pass(batch))
        prefill = forward.pass_bytes(prompts, batch.longest_prompt)
        cache = (_slots(batch) + prompts * batch.longest_prompt) * forward.cache_bytes
        return prefill + cache + _batch_size(batch.rows) * forward.logit_bytes

    def start(self, batch: DecodeBatch) -> Decoding:
        return _FusedDecoding(self.model, batch, self._prefill(batch))

    def _prefill(self, batch: DecodeBatch) -> list[Tensor]:
        """Each layer's cache, with the keys and values of the model's own forward for every prompt."""
        forward, count = self.forward, _prompts_per_pass(batch)
        layers = self.model.backbone.layers
        shape = (2 * forward.config.num_key_value_heads, layers[0].self_attn.head_dim)
        caches = [torch.empty(_slots(batch), *shape, dtype=forward.dtype, device=forward.device) for _ in layers]
        for first in range(0, len(batch.prompts), count):
            # Padding on the right needs no mask. A cache without a config keeps what is outside a window too.
            prompts = [torch.tensor(prompt) for prompt in batch.prompts[first : first + count]]
            ids = pad_sequence(prompts, batch_first=True).to(forward.device)
            past = forward(ids, use_cache=True, **{forward.cache_name: DynamicCache()})[forward.cache_name]
            for cache, layer in zip(caches, past.layers, strict=True):
                stored = cache[: _first_own_slot(batch)].view(-1, batch.longest_prompt, *shape).transpose(1, 2)
                stored[first : first + count, :, : ids.shape[1]] = torch.cat([layer.keys, layer.values], 1)
            del past  # before the next pass makes its own
        return caches


class _FusedDecoding:
    """Unfinished rows come first in every buffer. Each starts by reading its prompt's last token into its own slots.

    Between two calls, `logits` holds each row's next distribution, or the device is at work on it.
    """

    def __init__(self, model: FusedModel, batch: DecodeBatch, caches: list[Tensor]) -> None:
        self.device, self.sampling, self.rows = caches[0].device, batch.sampling, batch.rows
        size, vocab = _batch_size(batch.rows), len(model.head.weight)
        last_tokens = [batch.prompts[prompt][-1] for prompt in batch.prompt_of_row]
        self.tokens = torch.tensor(last_tokens + [0] * (size - batch.rows), device=self.device)
        self.layout = torch.tensor(_layout(batch, size), dtype=torch.int32, device=self.device)
        self.logits = torch.empty(size, vocab, dtype=torch.float32, device=self.device)
        self.uniforms = batch.uniforms(self.device).transpose(0, 1).contiguous()
        self.is_stop = torch.zeros(vocab, dtype=torch.bool, device=self.device)
        self.is_stop[[token for token in batch.sampling.stop_token_ids if 0 <= token < vocab]] = True
        rotary = model.rotary(batch.longest_prompt + batch.sampling.max_tokens)
        self.step = partial(model.step, caches=caches, rotary=rotary)
        self.graphs: dict[int, Callable[[], None]] = {}
        self._graph(size)()

    def advance(self, position: int) -> tuple[Tensor, Tensor]:
        size = _batch_size(self.rows)
        replay, steps = self._graph(size), [self._sample(self.uniforms[position])]
        for uniforms in self.uniforms[position + 1 : position + STEPS_PER_SYNC]:
            replay()
            steps.append(self._sample(uniforms))
        tokens, logprobs = (torch.stack(column, 1).to("cpu", non_blocking=True) for column in zip(*steps, strict=True))
        copied = torch.get_device_module(self.device).Event()
        copied.record()
        if position + STEPS_PER_SYNC < self.sampling.max_tokens:
            self._graph(_batch_size(size // 2))  # captured while the device is busy with these steps
            replay()  # the next call's first step, which keeps the device busy while the host looks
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


def _layout(batch: DecodeBatch, size: int) -> list[tuple[int, int, int, int]]:
    """See `attention`. The cache holds the prompts, `longest_prompt` slots apart, and then each row's own slots."""
    rows, first_own, longest = [], _first_own_slot(batch), batch.longest_prompt
    for row, prompt in enumerate(batch.prompt_of_row):
        shared = len(batch.prompts[prompt]) - 1
        rows.append((shared, shared, prompt * longest, first_own + row * batch.sampling.max_tokens))
    return rows + [(IDLE, 0, 0, 0)] * (size - batch.rows)


def _first_own_slot(batch: DecodeBatch) -> int:
    return len(batch.prompts) * batch.longest_prompt


def _slots(batch: DecodeBatch) -> int:
    return _first_own_slot(batch) + batch.rows * batch.sampling.max_tokens


def _prompts_per_pass(batch: DecodeBatch) -> int:
    return max(PREFILL_TOKENS // batch.longest_prompt, 1)


def _batch_size(rows: int) -> int:
    return max(triton.next_power_of_2(rows), MIN_BATCH)

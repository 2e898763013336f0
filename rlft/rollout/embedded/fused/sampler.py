# mypy: allow-untyped-defs
"""The plain sampler's two picks as two kernels, which read the logits once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.rollout.embedded import sampler
from rlft.rollout.engine import Sampling

BLOCKS_PER_PROGRAM = 8


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """As `sampler.sample`, for contiguous fp32 logits. Greedy and truncated sampling are left to it."""
    if sampling.temperature == 0 or sampler.is_truncated(sampling):
        return sampler.sample(logits, uniforms, sampling)
    rows, vocab = logits.shape
    size = sampler.block_size(vocab)
    blocks, scale = triton.cdiv(vocab, size), 1 / sampling.temperature
    log_masses = logits.new_empty(rows, blocks)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    _weigh_blocks[rows, triton.cdiv(blocks, BLOCKS_PER_PROGRAM)](
        logits, log_masses, vocab, blocks, scale, SIZE=size, COUNT=BLOCKS_PER_PROGRAM
    )
    _pick_token[(rows,)](logits, log_masses, uniforms.contiguous(), tokens, logprobs, vocab, blocks, scale, SIZE=size)
    return tokens, logprobs


@triton.jit
def _weigh_blocks(logits, log_masses, vocab, blocks, scale, SIZE: tl.constexpr, COUNT: tl.constexpr):
    row = tl.program_id(0)
    block = tl.program_id(1) * COUNT + tl.arange(0, COUNT)
    token = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    scores = tl.maximum(
        tl.load(logits + row * vocab + token, token < vocab, -float("inf")) * scale, -1e30, tl.PropagateNan.ALL
    )
    peak = tl.max(scores, 1)
    tl.store(
        log_masses + row * blocks + block, peak + tl.log(tl.sum(tl.exp(scores - peak[:, None]), 1)), block < blocks
    )


@triton.jit
def _pick(scores, uniform):
    """An index drawn from softmax(scores), never one of zero weight, and the scores' logsumexp."""
    peak = tl.max(scores)
    weights = tl.exp(scores - peak)
    sums = tl.where(weights > 0, tl.cumsum(weights), 0.0)
    return tl.argmax((sums > uniform * tl.max(sums)).to(tl.int32), 0), peak + tl.log(tl.sum(weights))


@triton.jit
def _pick_token(logits, log_masses, uniforms, tokens, logprobs, vocab, blocks, scale, SIZE: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, SIZE)  # there are at most SIZE blocks
    block_scores = tl.load(log_masses + row * blocks + index, index < blocks, -float("inf"))
    block, log_total = _pick(block_scores, tl.load(uniforms + 2 * row))
    block_logits = logits + row * vocab + block * SIZE
    scores = tl.load(block_logits + index, block * SIZE + index < vocab, -float("inf")) * scale
    member, _ = _pick(scores, tl.load(uniforms + 2 * row + 1))
    tl.store(tokens + row, block * SIZE + member)
    tl.store(logprobs + row, tl.load(block_logits + member) * scale - log_total)

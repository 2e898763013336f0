# mypy: allow-untyped-defs
"""The plain sampler's two picks as two kernels, which read the logits once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded import sampler
from rlft.engines.embedded.fused.cutoff import find_cutoffs
from rlft.engines.engine import Sampling

BLOCKS_PER_PROGRAM = 8


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """As `sampler.sample`, for contiguous fp32 logits. Greedy sampling is left to it."""
    if sampling.temperature == 0:
        return sampler.sample(logits, uniforms, sampling)
    rows, vocab = logits.shape
    size = sampler.block_size(vocab)
    blocks, scale = triton.cdiv(vocab, size), 1 / sampling.temperature
    log_masses = logits.new_empty(rows, blocks, 2)  # of all of a block's tokens, and of those that stay
    tokens, logprobs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    shared = logits, find_cutoffs(logits, sampling), log_masses, vocab, blocks, scale
    _weigh_blocks[rows, triton.cdiv(blocks, BLOCKS_PER_PROGRAM)](*shared, SIZE=size, COUNT=BLOCKS_PER_PROGRAM)
    _pick_token[(rows,)](*shared, uniforms.contiguous(), tokens, logprobs, SIZE=size)
    return tokens, logprobs


@triton.jit
def _truncate(logits, cutoffs, row):
    if cutoffs is not None:
        logits = tl.where(logits < tl.load(cutoffs + row), -float("inf"), logits)
    return logits


@triton.jit
def _log_mass(scores):
    """The logsumexp over the last axis, kept finite where every score is -inf."""
    scores = tl.maximum(scores, -1e30, tl.PropagateNan.ALL)
    peak = tl.max(scores, -1, keep_dims=True)
    return peak + tl.log(tl.sum(tl.exp(scores - peak), -1, keep_dims=True))


@triton.jit
def _weigh_blocks(logits, cutoffs, log_masses, vocab, blocks, scale, SIZE: tl.constexpr, COUNT: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * COUNT + tl.arange(0, COUNT)[:, None]
    token = block * SIZE + tl.arange(0, SIZE)[None, :]
    x = tl.load(logits + row * vocab + token, token < vocab, -float("inf"))
    pair = log_masses + 2 * (row * blocks + block)
    tl.store(pair, _log_mass(x * scale), block < blocks)
    tl.store(pair + 1, _log_mass(_truncate(x, cutoffs, row) * scale), block < blocks)


@triton.jit
def _pick(scores, uniform):
    """An index drawn from softmax(scores), never one of zero weight."""
    weights = tl.exp(scores - tl.max(scores))
    sums = tl.where(weights > 0, tl.cumsum(weights), 0.0)
    return tl.argmax((sums > uniform * tl.max(sums)).to(tl.int32), 0)


@triton.jit(do_not_specialize=["uniforms"])  # an odd number of rows moves their alignment
def _pick_token(logits, cutoffs, log_masses, vocab, blocks, scale, uniforms, tokens, logprobs, SIZE: tl.constexpr):
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)  # there are at most SIZE blocks
    pair = log_masses + 2 * (row * blocks + index)
    log_total = tl.sum(_log_mass(tl.load(pair, index < blocks, -float("inf"))))
    block = _pick(tl.load(pair + 1, index < blocks, -float("inf")), tl.load(uniforms + 2 * row))
    block_logits = logits + row * vocab + block * SIZE
    x = tl.load(block_logits + index, block * SIZE + index < vocab, -float("inf"))
    member = _pick(_truncate(x, cutoffs, row) * scale, tl.load(uniforms + 2 * row + 1))
    tl.store(tokens + row, block * SIZE + member)
    tl.store(logprobs + row, tl.load(block_logits + member) * scale - log_total)

# mypy: allow-untyped-defs
"""The lowest logit that top-k and top-p keep, found without a sort.

Both ask for the highest value at or above which a row has a given weight: k tokens, or a share p of the probability.
Floats are ordered like 32-bit integer keys, so the search settles that value's key four bits at a time. In each round,
every chunk of a row is weighed against 16 edges. The next round adds the chunks up, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap
from rlft.engines.engine import Sampling

CHUNK, SLICE = 8192, 512
BITS = 4  # per round


def find_cutoffs(logits: Tensor, sampling: Sampling) -> Tensor | None:
    """[rows] for contiguous fp32 logits [rows, vocab], or None if every token stays."""
    cutoffs = None
    if 0 < sampling.top_k < logits.shape[1]:
        cutoffs = _search(logits, float(sampling.top_k))
    if sampling.top_p < 1:
        cutoffs = _search(logits, float(sampling.top_p), logits.amax(1), 1 / sampling.temperature, cutoffs)
    return cutoffs


def _search(
    logits: Tensor, goal: float, peaks: Tensor | None = None, scale: float = 1.0, floors: Tensor | None = None
) -> Tensor:
    """`goal` is a count of tokens, or with `peaks` a share of the probability that lies at or above `floors`."""
    rows, vocab = logits.shape
    chunks, rounds = triton.cdiv(vocab, CHUNK), 32 // BITS
    weights = logits.new_empty(rows, rounds, chunks, 2**BITS)
    keys, cutoffs = logits.new_empty(rows, rounds, dtype=torch.int32), logits.new_empty(rows)
    for done in range(rounds + 1):
        _narrow[rows, chunks if done < rounds else 1](
            *(logits, peaks, floors, weights, keys, cutoffs, vocab, chunks, goal, scale, done),
            CHUNK=CHUNK,
            SLICE=SLICE,
            CHUNKS=triton.next_power_of_2(chunks),
            BITS=BITS,
            **overlap(logits.device),
        )
    return cutoffs


@triton.jit
def _as_logit(key):
    """A key is a float's magnitude bits, with its sign. Keys below that of -inf, which would be NaN, give -inf."""
    return tl.where(key < 0, -(2**31) - tl.maximum(key, -0x7F800000), key).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["done"])
def _narrow(
    logits, peaks, floors, weights, keys, cutoffs, vocab, chunks, goal, scale, done,
    CHUNK: tl.constexpr, SLICE: tl.constexpr, CHUNKS: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Move the row's key up to the last round's highest edge that met the goal, and weigh one chunk from there."""
    EDGES: tl.constexpr = 2**BITS
    ROUNDS: tl.constexpr = 32 // BITS
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    edge, every_chunk = tl.arange(0, EDGES), tl.arange(0, CHUNKS)[:, None]
    weights += row * ROUNDS * chunks * EDGES
    keys += row * ROUNDS
    await_inputs(OVERLAP)
    key, most, least = tl.full((), -(2**31), tl.int32), 1.0, 0.0
    if done > 0:
        if peaks is not None:  # the first round's first edge is below every token
            goal *= tl.sum(tl.load(weights + every_chunk * EDGES, every_chunk < chunks, 0.0))
        last = weights + (done - 1) * chunks * EDGES
        totals = tl.sum(tl.load(last + every_chunk * EDGES + edge[None, :], every_chunk < chunks, 0.0), 0)
        best = tl.max(tl.where((totals >= goal) & (totals > 0), edge, 0))
        key = tl.load(keys + done - 1) + (best << (32 - done * BITS))
        most = tl.load(last + chunk * EDGES + best)
        least = tl.load(last + chunk * EDGES + best + 1, best + 1 < EDGES, 0.0)
    if done == ROUNDS:
        tl.store(cutoffs + row, _as_logit(key))
    else:
        above = tl.full((EDGES,), most, tl.float32)
        if most != least:  # soon most chunks have nothing between the edges, and need not be read
            edges = _as_logit(key + (edge << (32 - (done + 1) * BITS)))[:, None]
            sums = tl.zeros((EDGES, SLICE), tl.float32)
            for first in tl.range(0, CHUNK, SLICE, loop_unroll_factor=2):  # a whole chunk would spill its registers
                token = chunk * CHUNK + first + tl.arange(0, SLICE)[None, :]
                x = tl.load(logits + row * vocab + token, token < vocab, -float("inf"))
                weight = 1.0 if peaks is None else tl.exp((x - tl.load(peaks + row)) * scale)
                if floors is not None:
                    weight = tl.where(x < tl.load(floors + row), 0.0, weight)
                sums = tl.where(x >= edges, sums + weight, sums)
            above = tl.sum(sums, 1)
        tl.store(weights + (done * chunks + chunk) * EDGES + edge, above)
        tl.store(keys + done, key, chunk == 0)

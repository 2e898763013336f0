"""The divergence through Triton: one program per token, which reads both rows of logits three times, in base 2."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from rlft.loss.kernels import LEFT_OUT, LN2, base2_logits
from rlft.loss.torch_divergence import TorchDivergence
from rlft.loss.triton_softmax import WORKSPACE_BYTES, TritonSoftmax

BLOCK = 2048


class TritonDivergence(TorchDivergence):
    student: TritonSoftmax
    teacher: TritonSoftmax

    @property
    def chunk_tokens(self) -> int:
        """Two models get twice the workspace of one."""
        most = 2 * WORKSPACE_BYTES // (self.student.out_width * (8 + self.student.head.weight.element_size()))
        return most // 128 * 128 or most

    def compare(self, own: Tensor, other: Tensor, targets: Tensor, scores: Tensor, learns: bool) -> Tensor | None:
        student = self.student
        out = student.head.weight.new_empty(len(own), student.out_width) if learns else None
        divergence_kernel[(len(own),)](
            own, other, targets, scores, out, student.vocab, student.out_width, self.gain,
            *student.transform, *self.teacher.transform, float(self.beta), BLOCK, num_warps=8,
        )  # fmt: skip
        return None if out is None else out[:, : student.vocab]


@triton.jit
def _load(products, columns, vocab, pre_cap, post_cap, CAPPED: tl.constexpr):
    logits, slope = base2_logits(tl.load(products + columns, columns < vocab, 0.0), pre_cap, post_cap, CAPPED)
    return tl.where(columns < vocab, logits, LEFT_OUT), slope


@triton.jit
def _log_total(products, vocab, pre_cap, post_cap, CAPPED: tl.constexpr, BLOCK: tl.constexpr):
    tops, sums = tl.full((BLOCK,), LEFT_OUT, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab, BLOCK):
        logits, _slope = _load(products, start + tl.arange(0, BLOCK), vocab, pre_cap, post_cap, CAPPED)
        higher = tl.maximum(tops, logits)
        sums = sums * tl.exp2(tops - higher) + tl.exp2(logits - higher)
        tops = higher
    top = tl.max(tops)
    return top + tl.log2(tl.sum(sums * tl.exp2(tops - top)))


@triton.jit
def _terms(log_p, log_v, BETA: tl.constexpr):
    """Each entry's share of the divergence, and of its derivative with respect to log p."""
    p, v = tl.exp2(log_p), tl.exp2(log_v)
    if BETA == 0:
        share, pull = v * (log_v - log_p) * LN2, -v
    elif BETA == 1:
        pull = p * (log_p - log_v) * LN2
        share = pull
    else:
        log_m = tl.log2(tl.maximum(p * (1 - BETA) + v * BETA, 1e-37))
        pull = p * (log_p - log_m) * (LN2 * (1 - BETA))
        share = pull + v * (log_v - log_m) * (LN2 * BETA)
    return share, pull


@triton.jit(do_not_specialize=["targets", "scores"])
def divergence_kernel(
    own, other, targets, scores, out, vocab, out_width, gain,
    pre_cap, post_cap, CAPPED: tl.constexpr, other_pre_cap, other_post_cap, OTHER_CAPPED: tl.constexpr,
    BETA: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, other = own + row * vocab, other + row * vocab
    total = _log_total(own, vocab, pre_cap, post_cap, CAPPED, BLOCK)
    other_total = _log_total(other, vocab, other_pre_cap, other_post_cap, OTHER_CAPPED, BLOCK)

    shares = tl.zeros((BLOCK,), tl.float32)
    pulls = tl.zeros((BLOCK,), tl.float32)
    surprises = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_p = _load(own, columns, vocab, pre_cap, post_cap, CAPPED)[0] - total
        log_v = _load(other, columns, vocab, other_pre_cap, other_post_cap, OTHER_CAPPED)[0] - other_total
        share, pull = _terms(log_p, log_v, BETA)
        shares += share
        pulls += pull
        surprises -= tl.exp2(log_p) * log_p
    target = tl.load(targets + row)
    product = tl.load(own + target, (target >= 0) & (target < vocab), float("nan"))
    tl.store(scores + 3 * row, tl.sum(shares))
    tl.store(scores + 3 * row + 1, (base2_logits(product, pre_cap, post_cap, CAPPED)[0] - total) * LN2)
    tl.store(scores + 3 * row + 2, tl.sum(surprises) * LN2)

    if out is not None:
        all_pulls = tl.sum(pulls)
        for start in range(0, vocab, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits, slope = _load(own, columns, vocab, pre_cap, post_cap, CAPPED)
            log_v = _load(other, columns, vocab, other_pre_cap, other_post_cap, OTHER_CAPPED)[0] - other_total
            gradient = _terms(logits - total, log_v, BETA)[1] - tl.exp2(logits - total) * all_pulls
            tl.store(out + row * out_width + columns, gradient * slope * gain, columns < vocab)

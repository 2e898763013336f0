"""The head's softmax through Triton: one matrix product whose logits never leave its fp32 accumulators.

The kernel stores e = exp(logit - shift), which is the gradient but for one factor per token. The shift is the target's
logit, known beforehand. If that overflows for some token, the chunk runs again with that token's shift lifted to its
largest logit. The retry is always launched and normally finds nothing to do, so the host never waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlft.hardware import gpu_generation, processors
from rlft.loss import kernels
from rlft.loss.head import Head, Scores, Slope, TorchSoftmax

WORKSPACE_BYTES = int(1.45 * 2**30)


class ProductTiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    tma: bool = False  # Hopper's copy engine, with one long-lived program per multiprocessor


HOPPER = ProductTiling(128, 256, 64, stages=4, tma=True)
# These two fit the 99 KiB of shared memory that consumer cards give a block.
PORTABLE = ProductTiling(128, 128, 64, stages=3)
FP32 = ProductTiling(128, 64, 32, stages=2)


def choose_tiling(weight: Tensor) -> ProductTiling:
    if weight.dtype == torch.float32:
        return FP32
    return HOPPER if gpu_generation(weight.device) == 9 and weight.shape[1] % 8 == 0 else PORTABLE


class _Chunk(NamedTuple):
    hidden: Tensor
    targets: Tensor
    target_logits: Tensor
    target_slopes: Tensor
    lifts: Tensor


class TritonSoftmax(TorchSoftmax):
    """Takes contiguous, 16-byte aligned operands of one dtype, and an fp32 bias."""

    def __init__(self, head: Head, temperature: float) -> None:
        super().__init__(head, temperature)
        self.vocab, self.width = head.weight.shape
        self.tiling, self.processors = choose_tiling(head.weight), processors(head.weight.device)
        self.column_tiles = math.ceil(self.vocab / self.tiling.columns)
        self.out_width = math.ceil(self.vocab / 64) * 64
        self.gain = head.scale / temperature
        cap = head.softcap or 1.0
        self.transform = (head.scale / cap, cap / temperature / math.log(2), head.softcap is not None)

    @property
    def chunk_tokens(self) -> int:
        floats = 2 * self.column_tiles + 32  # the partial sums, and the objective's own vectors
        per_token = (self.out_width + self.width) * self.head.weight.element_size() + 4 * floats
        most = WORKSPACE_BYTES // per_token
        # Counts that divide evenly among the multiprocessors leave none idle at the end of a product.
        return next(most // unit * unit for unit in (32 * self.processors, self.tiling.rows, 1) if most >= unit)

    def score(self, hidden: Tensor, targets: Tensor) -> Scores:
        return self._score(self._start(hidden, targets), None)[0]

    def score_with_slope(self, hidden: Tensor, targets: Tensor) -> tuple[Scores, Slope]:
        chunk, out = self._start(hidden, targets), hidden.new_empty(len(hidden), self.out_width)
        scores, factor = self._score(chunk, out)
        return scores, Slope(out[:, : self.vocab], factor)

    def gradient(self, hidden: Tensor, targets: Tensor, scores: Scores, grads: Scores) -> Tensor:
        chunk, out = self._start(hidden, targets), hidden.new_empty(len(hidden), self.out_width)
        shifts = chunk.target_logits - scores.logprobs / math.log(2)  # makes e the probability, which cannot overflow
        by_logprob, by_entropy = -self.gain * grads.logprobs, -self.gain * grads.entropy
        line = torch.stack([by_logprob + by_entropy * scores.entropy, by_entropy * math.log(2)])
        self._exponentiate(chunk, shifts, line, out, None)
        at_target = by_logprob * scores.logprobs.expm1()
        at_target += by_entropy * scores.logprobs.exp() * (scores.logprobs + scores.entropy)
        out.scatter_(1, targets[:, None], (at_target * chunk.target_slopes).to(out.dtype)[:, None])
        return out[:, : self.vocab]

    def multiply(self, logit_grads: Tensor, weight: Tensor, out: Tensor) -> None:
        # With about one tile of output per multiprocessor, cuBLAS may leave half of them idle. Four sums fill them.
        if 0.5 < out.numel() / (128 * 256 * self.processors) < 1.5 and len(weight) % 4 == 0:
            quarters = logit_grads.unflatten(1, (4, -1)).transpose(0, 1)
            torch.sum(torch.bmm(quarters, weight.unflatten(0, (4, -1))), 0, out=out)
        else:
            super().multiply(logit_grads, weight, out)

    def scale_rows(self, matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        n, rows = len(matrix), 8
        kernels.scale_kernel[(math.ceil(n / rows),)](matrix, factor, out, n, self.width, factor.dim(), rows, 512)
        return out

    def _start(self, hidden: Tensor, targets: Tensor) -> _Chunk:
        vectors = (torch.empty_like(targets, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32))
        chunk = _Chunk(hidden, targets, *vectors)
        kernels.target_kernel[(len(hidden),)](
            hidden, self.head.weight, self.head.bias, *chunk[1:], self.vocab, self.width, *self.transform, 1024
        )
        return chunk

    def _score(self, chunk: _Chunk, out: Tensor | None) -> tuple[Scores, Tensor]:
        n, rows = len(chunk.hidden), 16
        partials = chunk.target_logits.new_empty(self.column_tiles, 2, n)
        self._exponentiate(chunk, chunk.target_logits, None, out, partials)
        logprobs, entropy, factor = (torch.empty_like(chunk.target_logits) for _ in range(3))
        kernels.finish_kernel[(math.ceil(n / rows),)](
            partials, *chunk[1:], logprobs, entropy, factor, out,
            n, self.column_tiles, self.vocab, self.out_width, self.gain, rows, 128,
        )  # fmt: skip
        return Scores(logprobs, entropy), factor

    def _exponentiate(
        self, chunk: _Chunk, shifts: Tensor, line: Tensor | None, out: Tensor | None, partials: Tensor | None
    ) -> None:
        n, tiling = len(chunk.hidden), self.tiling
        hidden, weight, half = chunk.hidden, self.head.weight, tiling.columns // 2
        if tiling.tma:
            hidden = TensorDescriptor.from_tensor(hidden, [tiling.rows, tiling.depth])
            weight = TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth])
            out = None if out is None else TensorDescriptor.from_tensor(out, [tiling.rows, half])
        tiles = math.ceil(n / tiling.rows) * self.column_tiles
        beaten = None
        if partials is not None and self.beaten is not None:
            self.beaten.append(beaten := torch.zeros_like(chunk.lifts))
        for retry in range(1 if partials is None else 2):
            kernels.exp_kernel[(min(tiles, self.processors) if tiling.tma or retry else tiles,)](
                hidden, weight, self.head.bias, chunk.targets, shifts, chunk.lifts, line, out, partials, beaten, retry,
                n, self.vocab, self.width, self.out_width, *self.transform, self.vocab % half != 0,
                tiling.rows, tiling.columns, tiling.depth, 32, tiling.tma,
                num_warps=8, num_stages=tiling.stages,
            )  # fmt: skip

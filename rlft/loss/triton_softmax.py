"""The head's softmax through Triton: one matrix product whose logits never leave its fp32 accumulators.

The kernel stores e = exp(logit - shift), which is the gradient but for one factor per token. The shift is the target's
logit, known beforehand. If that overflows for some token, the chunk runs again with the largest logit as that token's
shift. The second attempt is always launched and normally finds nothing to do, so the host never waits for the device.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlft.loss import kernels
from rlft.loss.head import Head, Scores, Slope, TorchSoftmax

WORKSPACE_BYTES = int(1.4 * 2**30)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    persistent: bool = False


HOPPER = Tiling(128, 256, 64, warps=8, stages=3, tma=True, persistent=True)
# These two fit the 99 KiB of shared memory that consumer cards give a block.
PORTABLE = Tiling(128, 128, 64, warps=8, stages=3)
FP32 = Tiling(128, 64, 32, warps=8, stages=2)


def choose_tiling(weight: Tensor) -> Tiling:
    if weight.dtype == torch.float32:
        return FP32
    is_hopper = weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] == 9
    return HOPPER if is_hopper and weight.shape[1] % 8 == 0 else PORTABLE


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


class _Chunk(NamedTuple):
    hidden: Tensor
    targets: Tensor
    target_logits: Tensor
    target_slopes: Tensor
    shifts: Tensor
    pending: Tensor  # [2]: whether each attempt has work to do


class TritonSoftmax(TorchSoftmax):
    """Takes contiguous, 16-byte aligned operands of one dtype."""

    def __init__(self, head: Head, temperature: float) -> None:
        super().__init__(head, temperature)
        self.vocab, self.width = head.weight.shape
        self.tiling = choose_tiling(head.weight)
        self.column_tiles = -(-self.vocab // self.tiling.columns)
        self.out_width = -(-self.vocab // 64) * 64  # aligned rows keep any vocabulary on the fast matrix kernels
        self.gain = head.scale / temperature
        cap = head.softcap or 1.0
        self.transform = (head.scale / cap, cap / temperature / math.log(2), head.softcap is not None)

    @property
    def chunk_tokens(self) -> int:
        per_token = (self.out_width + self.width) * self.head.weight.element_size() + 3 * 4 * self.column_tiles
        return max(1, WORKSPACE_BYTES // per_token)

    def score(self, hidden: Tensor, targets: Tensor) -> Scores:
        return self._score(self._start(hidden, targets), None)[0]

    def score_with_slope(self, hidden: Tensor, targets: Tensor) -> tuple[Scores, Slope]:
        out = hidden.new_empty(len(hidden), self.out_width)
        scores, factor = self._score(self._start(hidden, targets), out)
        return scores, Slope(out[:, : self.vocab], factor)

    def gradient(self, hidden: Tensor, targets: Tensor, scores: Scores, grads: Scores) -> Tensor:
        chunk = self._start(hidden, targets)
        chunk.shifts.sub_(scores.logprobs, alpha=1 / math.log(2))  # now e is the probability
        by_logprob, by_entropy = -self.gain * grads.logprobs, -self.gain * grads.entropy
        line = torch.stack([by_logprob + by_entropy * scores.entropy, by_entropy * math.log(2)])
        out = hidden.new_empty(len(hidden), self.out_width)
        self._exponentiate(chunk, out, line=line)
        at_target = by_logprob * scores.logprobs.expm1()
        at_target += by_entropy * scores.logprobs.exp() * (scores.logprobs + scores.entropy)
        out.scatter_(1, targets[:, None], (at_target * chunk.target_slopes).to(out.dtype)[:, None])
        return out[:, : self.vocab]

    def scale_rows(self, matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        n, rows = len(matrix), 8
        kernels.scale_kernel[(-(-n // rows),)](matrix, factor, out, n, self.width, factor.dim(), rows, 512)
        return out

    def _start(self, hidden: Tensor, targets: Tensor) -> _Chunk:
        vectors = [hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3)]
        chunk = _Chunk(hidden, targets, *vectors, hidden.new_empty(2, dtype=torch.int32))
        kernels.target_kernel[(len(hidden),)](
            hidden, self.head.weight, self.head.bias, *chunk[1:], self.vocab, self.width, *self.transform, 1024
        )
        return chunk

    def _score(self, chunk: _Chunk, out: Tensor | None) -> tuple[Scores, Tensor]:
        n, rows = len(chunk.hidden), 16
        partials = chunk.shifts.new_empty(self.column_tiles, 3, n)
        logprobs, entropy, factor = (torch.empty_like(chunk.shifts) for _ in range(3))
        for attempt in range(2):
            self._exponentiate(chunk, out, partials=partials, attempt=attempt)
            kernels.finish_kernel[(-(-n // rows),)](
                partials, *chunk[1:5], logprobs, entropy, factor, out, chunk.pending, attempt,
                n, self.column_tiles, self.vocab, self.out_width, self.gain, rows, 128,
            )  # fmt: skip
        return Scores(logprobs, entropy), factor

    def _exponentiate(
        self,
        chunk: _Chunk,
        out: Tensor | None,
        line: Tensor | None = None,
        partials: Tensor | None = None,
        attempt: int = 0,
    ) -> None:
        n, tiling = len(chunk.hidden), self.tiling
        hidden, weight = chunk.hidden, self.head.weight
        if tiling.tma:
            hidden = TensorDescriptor.from_tensor(hidden, [tiling.rows, tiling.depth])
            weight = TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth])
            out = None if out is None else TensorDescriptor.from_tensor(out, [tiling.rows, tiling.columns])
        programs = -(-n // tiling.rows) * self.column_tiles
        if tiling.persistent or attempt:
            programs = min(programs, _processors(chunk.hidden.device))
        kernels.exp_kernel[(programs,)](
            hidden, weight, self.head.bias, chunk.targets, chunk.shifts, line, out, partials, chunk.pending, attempt,
            n, self.vocab, self.width, self.out_width, *self.transform,
            tiling.rows, tiling.columns, tiling.depth, 16, tiling.tma, tiling.persistent,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip

# mypy: allow-untyped-defs
"""The RMS norm that follows a product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap, sum_parts


def add_and_norm(
    residual: Tensor | None, parts: Tensor, gain: Tensor, constants: tuple[float, float], dtype: torch.dtype
) -> Tensor:
    """The norm of the sum of parts [parts, rows, width] and any fp32 residual [rows, width], which takes that sum."""
    count, rows, width = parts.shape
    out = parts.new_empty(rows, width, dtype=dtype)
    _add_and_norm[(rows,)](
        *(residual, parts, gain, out, parts.stride(0), width, *constants),
        PARTS=count,
        BLOCK=triton.next_power_of_2(width),
        num_warps=16 if rows <= 256 else 4,
        **overlap(out.device),
    )
    return out


@triton.jit
def _add_and_norm(
    residual, parts, weight, out, stride, width, epsilon, offset,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + column, column < width
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32) + offset
    await_inputs(OVERLAP)
    hidden = sum_parts(parts + offsets, inside, stride, PARTS)
    if residual is not None:
        hidden += tl.load(residual + offsets, inside, 0.0)
        tl.store(residual + offsets, hidden, inside)
    tl.store(out + offsets, hidden * tl.rsqrt(tl.sum(hidden * hidden) / width + epsilon) * gain, inside)

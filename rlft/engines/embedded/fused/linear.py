# mypy: allow-untyped-defs
"""Products of a few rows with large weights, and the residual norm that follows them.

Such a product is bound by reading its weight. A narrow weight has too few tiles to keep the device busy, so its inner
dimension is split as well. The fp32 parts are added up by the next kernel, in a fixed order.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.engines.embedded.fused.launch import await_inputs, overlap, shared_memory
from rlft.hardware import processors

BLOCK_OUTPUTS = 64
MAX_PARTS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """fp32 parts [parts, rows, outputs] that sum to scale * (x @ weight.T + bias), or that one part in `out`."""
    if out is None:
        _, tiles, depth = _tiling(x, weight, gated=False)
        parts = min(processors(x.device) // math.prod(tiles), triton.cdiv(x.shape[1], 3 * depth), MAX_PARTS)
        out = x.new_empty(max(parts, 1), len(x), len(weight), dtype=torch.float32)
    _launch(x, weight, None, bias, out, scale)
    return out


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """silu(x @ gate.T) * (x @ up.T), from the two weights where they lie."""
    out = x.new_empty(1, len(x), len(gate))
    _launch(x, gate, up, None, out, 1.0)
    return out[0]


def add_and_norm(residual: Tensor, parts: Tensor, norm: Any) -> Tensor:
    """Add parts [parts, rows, width] to the fp32 residual [rows, width] in place, and return its RMS norm."""
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=norm.weight.dtype)
    _add_and_norm[(rows,)](
        *(residual, parts, norm.weight, out, parts.stride(0), width, norm.variance_epsilon),
        PARTS=len(parts),
        BLOCK=triton.next_power_of_2(width),
        num_warps=16,
        **overlap(out.device),
    )
    return out


def _tiling(x: Tensor, weight: Tensor, gated: bool) -> tuple[int, tuple[int, int], int]:
    """Rows per tile, how many tiles there are over rows and outputs, and the inputs read per step."""
    block = min(max(triton.next_power_of_2(len(x)), 16), 128)
    tiles = triton.cdiv(len(x), block), triton.cdiv(len(weight), BLOCK_OUTPUTS)
    return block, tiles, (256 if block <= (16 if gated else 64) else 128) // x.itemsize


def _launch(x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, out: Tensor, scale: float) -> None:
    block, tiles, depth = _tiling(x, weight, gated=up is not None)
    stage_bytes = (block + BLOCK_OUTPUTS * (1 if up is None else 2)) * depth * x.itemsize
    stages = shared_memory(x.device) // stage_bytes
    # A program with a processor to itself needs a deep pipeline to hide its loads. Otherwise two should fit on one.
    stages = min(stages, 6) if math.prod(tiles) * len(out) <= processors(x.device) else min(stages // 2, 4)
    _product[*tiles, len(out)](
        *(x, weight, up, bias, out, len(x), *weight.shape, scale),
        BLOCK_ROWS=block,
        BLOCK_OUTPUTS=BLOCK_OUTPUTS,
        DEPTH=depth,
        num_stages=max(stages, 3),
        **overlap(x.device),
    )


@triton.jit
def _product(
    x, weight, up, bias, out, rows, outputs, inputs, scale,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    part = tl.program_id(2)
    share = tl.cdiv(inputs, DEPTH * tl.num_programs(2)) * DEPTH
    first = part * share
    # Tiles past an edge wrap around, and are masked when they are stored.
    weight_rows = (output % outputs).to(tl.int64) * inputs
    x_rows = (row % rows) * inputs
    await_inputs(OVERLAP)
    # Transposed, so that the weight fills the side of the tensor cores' tile that must be large.
    total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    up_total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for step in range(tl.cdiv(tl.minimum(share, inputs - first), DEPTH)):
        inner = first + step * DEPTH + tl.arange(0, DEPTH)
        x_tile = tl.load(x + x_rows[None, :] + inner[:, None], inner[:, None] < inputs, 0.0)
        offsets, inside = weight_rows[:, None] + inner[None, :], inner[None, :] < inputs
        total = tl.dot(tl.load(weight + offsets, inside, 0.0), x_tile, total, input_precision="ieee")
        if up is not None:
            up_total = tl.dot(tl.load(up + offsets, inside, 0.0), x_tile, up_total, input_precision="ieee")
    if up is not None:
        total *= tl.sigmoid(total) * up_total
    if bias is not None:
        total += tl.load(bias + output, (output < outputs) & (part == 0), 0.0).to(tl.float32)[:, None]
    targets = out + (part * rows + row[None, :]) * outputs + output[:, None]
    tl.store(targets, total * scale, (row[None, :] < rows) & (output[:, None] < outputs))


@triton.jit
def sum_parts(pointers, mask, stride, PARTS: tl.constexpr):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def _add_and_norm(
    residual, parts, weight, out, stride, width, epsilon,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + column, column < width
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    hidden = tl.load(residual + offsets, inside, 0.0) + sum_parts(parts + offsets, inside, stride, PARTS)
    tl.store(residual + offsets, hidden, inside)
    tl.store(out + offsets, hidden * tl.rsqrt(tl.sum(hidden * hidden) / width + epsilon) * gain, inside)

# mypy: allow-untyped-defs
"""Products of a few rows with large weights.

Such a product is bound by reading its weight. A narrow weight has too few tiles to keep the device busy, so its inner
dimension is split as well. The fp32 parts are added up by the next kernel, in a fixed order.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from rlft.engines.embedded.fused.launch import await_inputs, overlap, shared_memory, tanh
from rlft.hardware import processors

BLOCK_OUTPUTS = 64
MAX_PARTS = 8
MOST_ROWS = 128  # beyond which cuBLAS is faster
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


class Linear:
    """Layers that read the same inputs, as one. It copies plain ones to join them, and calls any others as they are."""

    def __init__(self, *layers: Any, may_copy: bool = True) -> None:
        self.layers, self.weight, self.bias = layers, None, None
        if may_copy and all(type(layer) is nn.Linear for layer in layers):
            self.weight = _joined([layer.weight for layer in layers])
            self.bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])

    def __call__(self, x: Tensor, scale: float = 1.0) -> Tensor:
        """Parts [parts, rows, outputs] that sum to `scale` times the layers' outputs."""
        if self.weight is None:
            whole = _joined([layer(x) for layer in self.layers], 1)
        elif len(x) > MOST_ROWS:
            whole = nn.functional.linear(x, self.weight, self.bias)
        else:
            _, tiles, depth = _tiling(x, self.weight, gated=False)
            count = min(processors(x.device) // math.prod(tiles), triton.cdiv(x.shape[1], 3 * depth), MAX_PARTS)
            parts = x.new_empty(max(count, 1), len(x), len(self.weight), dtype=torch.float32)
            _launch(x, self.weight, None, self.bias, parts, scale)
            return parts
        return (whole if scale == 1 else whole * scale)[None]


def write_logits(x: Tensor, head: nn.Linear, scale: float, softcap: float | None, out: Tensor) -> None:
    _launch(x, head.weight, None, head.bias, out[None], scale, softcap)


def gated(x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
    """activation(gate(x)) * up(x), for layers without a bias."""
    if len(x) <= MOST_ROWS and gate.weight is not None and up.weight is not None:
        out = x.new_empty(len(x), len(gate.weight))
        _launch(x, gate.weight, up.weight, None, out[None], 1.0, activation=activation)
        return out
    gates, ups = (parts[0] if len(parts) == 1 else parts.sum(0) for parts in (gate(x), up(x)))
    out = torch.empty_like(gates, dtype=x.dtype)
    _gate[(triton.cdiv(out.numel(), 2048),)](gates, ups, out, out.numel(), activation, 2048, **overlap(x.device))
    return out


def _joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _tiling(x: Tensor, weight: Tensor, gated: bool) -> tuple[int, tuple[int, int], int]:
    """Rows per tile, how many tiles there are over rows and outputs, and the inputs read per step."""
    block = min(max(triton.next_power_of_2(len(x)), 16), 128)
    tiles = triton.cdiv(len(x), block), triton.cdiv(len(weight), BLOCK_OUTPUTS)
    return block, tiles, (256 if block <= (16 if gated else 64) else 128) // x.itemsize


def _launch(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    scale: float,
    softcap: float | None = None,
    activation: str | None = None,
) -> None:
    block, tiles, depth = _tiling(x, weight, gated=up is not None)
    stage_bytes = (block + BLOCK_OUTPUTS * (1 if up is None else 2)) * depth * x.itemsize
    stages = shared_memory(x.device) // stage_bytes
    # A program with a processor to itself needs a deep pipeline to hide its loads. Otherwise two should fit on one.
    stages = min(stages, 6) if math.prod(tiles) * len(out) <= processors(x.device) else min(stages // 2, 4)
    _product[*tiles, len(out)](
        *(x, weight, up, bias, out, len(x), *weight.shape, scale, softcap),
        ACTIVATION=activation,
        BLOCK_ROWS=block,
        BLOCK_OUTPUTS=BLOCK_OUTPUTS,
        DEPTH=depth,
        num_stages=max(stages, 3),
        **overlap(x.device),
    )


@triton.jit
def _product(
    x, weight, up, bias, out, rows, outputs, inputs, scale, softcap, ACTIVATION: tl.constexpr,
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
        total = _activate(total, ACTIVATION) * up_total
    if bias is not None:
        total += tl.load(bias + output, (output < outputs) & (part == 0), 0.0).to(tl.float32)[:, None]
    total *= scale
    if softcap is not None:
        total = tanh(total / softcap) * softcap
    targets = out + (part * rows + row[None, :]).to(tl.int64) * outputs + output[:, None]
    tl.store(targets, total, (row[None, :] < rows) & (output[:, None] < outputs))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    return x * tl.sigmoid(x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _gate(gates, ups, out, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    gate, up = tl.load(gates + index, index < count).to(tl.float32), tl.load(ups + index, index < count)
    tl.store(out + index, _activate(gate, ACTIVATION) * up, index < count)

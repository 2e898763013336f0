"""Add half-precision gradients to their fp32 sums at the speed of memory, which torch's mixed-type kernels miss."""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

BLOCK, ROWS, COLUMNS = 2048, 128, 128


def add(total: Tensor, part: Tensor) -> None:
    _add[(-(-total.numel() // BLOCK),)](total, part.contiguous(), total.numel(), BLOCK)


def add_rows(total: Tensor, rows: Tensor) -> None:
    count, width = rows.shape
    _add_rows[-(-count // ROWS), -(-width // COLUMNS)](
        total, rows.contiguous(), count, width, ROWS, COLUMNS, num_warps=8
    )


@triton.jit
def _add(total, part, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(total + offsets, tl.load(total + offsets, inside) + tl.load(part + offsets, inside).to(tl.float32), inside)


@triton.jit(do_not_specialize=["count"])
def _add_rows(total, matrix, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(matrix + rows * width + columns[None, :], (rows < count) & (columns < width)[None, :], 0.0)
    tl.atomic_add(total + columns, tl.sum(tile.to(tl.float32), 0), columns < width, sem="relaxed")

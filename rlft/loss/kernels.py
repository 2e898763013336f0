"""The Triton kernels of the fused head. `triton_softmax.py` says how they fit together.

Logits are kept in base 2, with the temperature applied. No kernel is specialised on the token count `n`.
"""

import triton
import triton.language as tl

LN2 = tl.constexpr(0.6931471805599453)
LEFT_OUT = tl.constexpr(-1e30)  # finite, so that exp2(x) * x is 0
MIN_BIAS = tl.constexpr(-1e5)  # stands in for the -inf that rules a token out
MAX_EXPONENT = tl.constexpr(50.0)  # leaves fp32 room to sum the exponentials, and to divide small gradients by them


@triton.jit
def _logits(products, pre_cap, post_cap, CAPPED: tl.constexpr):
    """Base-2 logits, and the slope of the soft cap."""
    if CAPPED:
        decay = tl.exp(-2 * tl.abs(products * pre_cap))
        share = 1 / (1 + decay)
        tanh = (1 - decay) * share
        return tl.where(products * pre_cap < 0, -tanh, tanh) * post_cap, 4 * decay * share * share
    else:
        return products * (pre_cap * post_cap), 1.0


@triton.jit(do_not_specialize=["targets"])
def target_kernel(
    hidden, weight, bias, targets, target_logits, target_slopes, shifts, pending, vocab, width, pre_cap, post_cap,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token: its target's logit, which is also the first shift. An id out of range gives NaN."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row).to(tl.int64)
    valid = (target >= 0) & (target < vocab)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        ks = start + tl.arange(0, BLOCK)
        states = tl.load(hidden + row * width + ks, ks < width, 0.0).to(tl.float32)
        sums += states * tl.load(weight + target * width + ks, (ks < width) & valid, 0.0).to(tl.float32)
    product = tl.sum(sums)
    if bias is not None:
        product += tl.maximum(tl.load(bias + target, valid, 0.0).to(tl.float32), MIN_BIAS)
    logit, slope = _logits(product, pre_cap, post_cap, CAPPED)
    logit = tl.where(valid, logit, float("nan"))
    tl.store(target_logits + row, logit)
    tl.store(shifts + row, logit)
    tl.store(target_slopes + row, slope)
    if row == 0:
        attempts = tl.arange(0, 2)
        tl.store(pending + attempts, 1 - attempts)


@triton.jit
def _product(
    hidden, weight, first_row, first_column, n, vocab, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One fp32 tile of hidden @ weight.T. What lies past the edges is finite and meaningless."""
    if not TMA:
        ks = tl.arange(0, DEPTH)
        rows = tl.minimum(first_row + tl.arange(0, ROWS), n - 1).to(tl.int64)
        columns = tl.minimum(first_column + tl.arange(0, COLUMNS), vocab - 1).to(tl.int64)
        left = hidden + rows[:, None] * width + ks[None, :]
        right = weight + columns[None, :] * width + ks[:, None]
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, width, DEPTH):
        if TMA:
            a, b = hidden.load([first_row, k]), weight.load([first_column, k]).T
        else:
            a, b = tl.load(left + k, ks[None, :] < width - k, 0.0), tl.load(right + k, ks[:, None] < width - k, 0.0)
        tile = tl.dot(a, b, tile, input_precision="tf32x3")  # only affects fp32, whose accuracy it keeps
    return tile


@triton.jit(do_not_specialize=["n", "attempt", "targets"])
def exp_kernel(
    hidden, weight, bias, targets, shifts, line, out, partials, pending, attempt, n, vocab, width, out_width,
    pre_cap, post_cap, CAPPED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
):  # fmt: skip
    """With x = logits - shifts and e = 2^x, for all tokens but the target, tile by tile:

    `partials` [tiles, 3, n] gets the sum of e, the sum of e * x, and the largest x.
    `out` gets e, times the cap's slope, times `line[0] + line[1] * x`. Any of these three may be None.
    """
    row_tiles, column_tiles = tl.cdiv(n, ROWS), tl.cdiv(vocab, COLUMNS)
    tiles = row_tiles * column_tiles * tl.load(pending + attempt)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        i, j = tl.swizzle2d(tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, GROUP)
        rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
        shift = tl.load(shifts + rows, rows < n, 0.0)
        target = tl.load(targets + rows, rows < n, 0).to(tl.int32)
        products = _product(hidden, weight, i * ROWS, j * COLUMNS, n, vocab, width, ROWS, COLUMNS, DEPTH, TMA)
        if bias is not None:
            products += tl.maximum(tl.load(bias + columns, columns < vocab, 0.0).to(tl.float32), MIN_BIAS)[None, :]
        logits, slope = _logits(products, pre_cap, post_cap, CAPPED)
        x = tl.where(
            (columns[None, :] == target[:, None]) | (columns[None, :] >= vocab), LEFT_OUT, logits - shift[:, None]
        )
        e = tl.exp2(x)
        if out is not None:
            values = e * slope
            if line is not None:
                values *= tl.load(line + rows, rows < n)[:, None] + tl.load(line + n + rows, rows < n)[
                    :, None
                ] * tl.maximum(x, -200.0)
            if TMA:
                out.store([i * ROWS, j * COLUMNS], values.to(out.dtype))
            else:
                inside = (rows[:, None] < n) & (columns[None, :] < out_width)
                tl.store(out + rows[:, None].to(tl.int64) * out_width + columns[None, :], values, inside)
        if partials is not None:
            cells = partials + j * 3 * n + rows
            tl.store(cells, tl.sum(e, 1), rows < n)
            tl.store(cells + n, tl.sum(e * x, 1), rows < n)
            tl.store(cells + 2 * n, tl.max(x, 1), rows < n)


@triton.jit(do_not_specialize=["n", "attempt", "targets"])
def finish_kernel(
    partials, targets, target_logits, target_slopes, shifts, logprobs, entropy, factors, out, pending, attempt,
    n, tiles, vocab, out_width, gain, ROWS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Sum the partials into scores and fill the target's column of `out`. Ask for a second attempt on overflow."""
    if tl.load(pending + attempt) == 0:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < n
    sums = tl.zeros((TILES, ROWS), tl.float32)
    moments = tl.zeros((TILES, ROWS), tl.float32)
    tops = tl.zeros((TILES, ROWS), tl.float32)
    for start in range(0, tiles, TILES):
        js = start + tl.arange(0, TILES)
        cells, present = partials + js[:, None] * 3 * n + rows[None, :], (js[:, None] < tiles) & inside[None, :]
        sums += tl.load(cells, present, 0.0)
        moments += tl.load(cells + n, present, 0.0)
        tops = tl.maximum(tops, tl.load(cells + 2 * n, present, 0.0))
    others, moment, top = tl.sum(sums, 0), tl.sum(moments, 0), tl.max(tops, 0)

    shift = tl.load(shifts + rows, inside, 0.0)
    target_x = tl.load(target_logits + rows, inside, 0.0) - shift
    target_e = tl.exp2(target_x)
    total = target_e + others
    # The correction makes this log1p(others) in the usual case, where target_e is 1.
    log_total = tl.log(total) + (others - (total - target_e)) / total
    tl.store(logprobs + rows, target_x * LN2 - log_total, inside)
    tl.store(entropy + rows, log_total - LN2 * (moment + target_e * target_x) / total, inside)
    if out is not None:
        tl.store(factors + rows, -gain / total, inside)
        target = tl.load(targets + rows, inside, -1)
        cells = out + rows.to(tl.int64) * out_width + target
        tl.store(cells, -others * tl.load(target_slopes + rows, inside), (target >= 0) & (target < vocab))

    overflowed = (top > MAX_EXPONENT) & (attempt == 0)
    tl.debug_barrier()  # every thread has read the old shifts
    tl.store(shifts + rows, shift + top, overflowed)
    tl.store(pending + 1 + rows * 0, 1, overflowed)


@triton.jit(do_not_specialize=["n", "factor_stride"])
def scale_kernel(matrix, factors, out, n, width, factor_stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """out = factors[:, None] * matrix. In place, a factor of 1 costs nothing, and the host need not look at it."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    factor = tl.load(factors + rows * factor_stride, rows < n, 1.0).to(tl.float32)
    if (matrix.to(tl.int64) == out.to(tl.int64)) & (tl.sum((factor != 1.0).to(tl.int32)) == 0):
        return
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells, inside = rows[:, None] * width + columns[None, :], (rows[:, None] < n) & (columns[None, :] < width)
        tl.store(out + cells, tl.load(matrix + cells, inside).to(tl.float32) * factor[:, None], inside)

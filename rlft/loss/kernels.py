"""The Triton kernels of the fused head. `triton_softmax.py` says how they fit together.

Logits are kept in base 2, with the temperature applied. No kernel is specialised on the token count `n`.
"""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

LN2 = tl.constexpr(0.6931471805599453)
LEFT_OUT = tl.constexpr(-1e30)  # finite, so that exp2(x) * x is 0
MIN_BIAS = tl.constexpr(-1e5)  # stands in for the -inf that rules a token out
MAX_EXPONENT = tl.constexpr(50)  # leaves fp32 room to sum the exponentials, and to divide small gradients by them


@triton.jit
def base2_logits(products, pre_cap, post_cap, CAPPED: tl.constexpr):
    """Base-2 logits, and the slope of the soft cap."""
    if CAPPED:
        root = tl.rsqrt(1 + tl.exp2(products * (2 / LN2 * pre_cap)))  # one instruction, where a division takes several
        share = root * root  # (1 - tanh) / 2
        return post_cap - 2 * post_cap * share, share * (4 - 4 * share)
    else:
        return products * (pre_cap * post_cap), 1.0


@triton.jit(do_not_specialize=["targets"])
def target_kernel(
    hidden, weight, bias, targets, target_logits, target_slopes, lifts, vocab, width, pre_cap, post_cap,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token: its target's logit, or NaN for an id out of range. It also zeroes the token's lift."""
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
    logit, slope = base2_logits(product, pre_cap, post_cap, CAPPED)
    tl.store(target_logits + row, tl.where(valid, logit, float("nan")))
    tl.store(target_slopes + row, slope)
    tl.store(lifts + row, 0)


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


@triton.jit
def _place(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Walks down GROUP rows of tiles before moving right, so that both operands are reused from the L2 cache."""
    first, rest = tile // (GROUP * column_tiles) * GROUP, tile % (GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, GROUP)
    return first + rest % height, rest // height


@triton.jit
def _any_lifted(lifts, n):
    found = tl.zeros((4096,), tl.int32)
    for start in range(0, n, 4096):
        rows = start + tl.arange(0, 4096)
        found |= tl.load(lifts + rows, rows < n, 0)
    return tl.max(found) > 0


@triton.jit
def _exponentiate(
    products, bias, target, shift, line, out, first_row, first_column, n, vocab, out_width, pre_cap, post_cap,
    CAPPED: tl.constexpr, RAGGED: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Store one block of `out`, and return each row's sum of e, sum of e * x and largest x."""
    rows, offsets = first_row + tl.arange(0, products.shape[0]), tl.arange(0, products.shape[1])
    columns = first_column + offsets
    if bias is not None:
        products += tl.maximum(tl.load(bias + columns, columns < vocab, 0.0), MIN_BIAS)[None, :]
    logits, slope = base2_logits(products, pre_cap, post_cap, CAPPED)
    # Each operation per logit costs about 1% of the product, so a block past the vocabulary is left out as a whole.
    x = logits - tl.where(first_column < vocab, shift, -LEFT_OUT)[:, None]
    x = tl.where(offsets[None, :] == (target - first_column)[:, None], LEFT_OUT, x)
    if RAGGED:
        x = tl.where(offsets[None, :] < vocab - first_column, x, LEFT_OUT)
    e = tl.exp2(x)
    if out is not None:
        values = e * slope
        if line is not None:
            values *= tl.load(line + rows, rows < n)[:, None]
            values += e * x * slope * tl.load(line + n + rows, rows < n)[:, None]
        if TMA:
            out.store([first_row, first_column], values.to(out.dtype))
        else:
            inside = (rows[:, None] < n) & (columns[None, :] < out_width)
            tl.store(out + rows[:, None].to(tl.int64) * out_width + columns[None, :], values, inside)
    return tl.sum(e, 1), tl.sum(e * x, 1), tl.max(x, 1)


@triton.jit(do_not_specialize=["n", "retry", "targets"])
def exp_kernel(
    hidden, weight, bias, targets, shifts, lifts, line, out, partials, beaten, retry, n, vocab, width, out_width,
    pre_cap, post_cap, CAPPED: tl.constexpr, RAGGED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """With x = logits - shifts and e = 2^x, for all but the target:

    `out` gets e, times the cap's slope, times `line[0] + line[1] * x`. `partials` [tiles, 2, n] gets each tile's sums
    of e and of e * x. `beaten` gets 1 where some x is positive. Any of these may be None.
    Where x is too large, `lifts` gets its maximum, which a `retry`
    adds to the shift. A retry with nothing lifted does nothing.
    """
    if retry != 0 and not _any_lifted(lifts, n):
        return
    row_tiles, column_tiles = tl.cdiv(n, ROWS), tl.cdiv(vocab, COLUMNS)
    # Flattened, the loop fetches the next tile's operands while this one is exponentiated.
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=TMA):
        i, j = _place(tile, row_tiles, column_tiles, GROUP)
        products = _product(hidden, weight, i * ROWS, j * COLUMNS, n, vocab, width, ROWS, COLUMNS, DEPTH, TMA)
        rows = i * ROWS + tl.arange(0, ROWS)
        shift = tl.load(shifts + rows, rows < n, 0.0) + tl.load(lifts + rows, (rows < n) & (retry != 0), 0)
        target = tl.load(targets + rows, rows < n, 0).to(tl.int32)
        halves = tl.split(products.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))  # a whole one spills registers
        sums, moments, top = _exponentiate(
            halves[0], bias, target, shift, line, out, i * ROWS, j * COLUMNS,
            n, vocab, out_width, pre_cap, post_cap, CAPPED, RAGGED, TMA,
        )  # fmt: skip
        more_sums, more_moments, other_top = _exponentiate(
            halves[1], bias, target, shift, line, out, i * ROWS, j * COLUMNS + COLUMNS // 2,
            n, vocab, out_width, pre_cap, post_cap, CAPPED, RAGGED, TMA,
        )  # fmt: skip
        if partials is not None:
            tl.store(partials + 2 * j * n + rows, sums + more_sums, rows < n)
            tl.store(partials + (2 * j + 1) * n + rows, moments + more_moments, rows < n)
            top = tl.maximum(top, other_top)
            if beaten is not None:
                tl.store(beaten + rows, 1, (top > 0) & (rows < n))
            top = top.to(tl.int32)
            tl.atomic_max(lifts + rows, top, (top > MAX_EXPONENT) & (rows < n) & (retry == 0), sem="relaxed")


@triton.jit(do_not_specialize=["n", "targets"])
def finish_kernel(
    partials, targets, target_logits, target_slopes, lifts, logprobs, entropy, factors, out,
    n, tiles, vocab, out_width, gain, ROWS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Sum the partials into scores. Fill the target's column of `out`, and each row's factor."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < n
    sums = tl.zeros((TILES, ROWS), tl.float32)
    moments = tl.zeros((TILES, ROWS), tl.float32)
    for start in range(0, tiles, TILES):
        js = start + tl.arange(0, TILES)
        cells, present = partials + js[:, None] * 2 * n + rows[None, :], (js[:, None] < tiles) & inside[None, :]
        sums += tl.load(cells, present, 0.0)
        moments += tl.load(cells + n, present, 0.0)
    others, moment = tl.sum(sums, 0), tl.sum(moments, 0)

    target_logit = tl.load(target_logits + rows, inside, 0.0)
    target_x = target_logit - (target_logit + tl.load(lifts + rows, inside, 0))  # rounded as the shift was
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

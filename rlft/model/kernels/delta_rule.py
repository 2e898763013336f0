"""The gated delta rule over packed tokens, a chunk at a time. A sample starts from the state that its prompt ends in.

`rlft.model.delta_net` has the same steps in torch. For a chunk that starts from the state S, with G the running sum
of its log decays and D[i, j] = exp(G[i] - G[j]) for j <= i:

    T = inverse(I + below_diagonal(beta * D * (K @ K.T)))
    U = T @ (beta * (V - exp(G) * (K @ S)))             what each token writes
    O = exp(G) * (Q @ S) + (D * (Q @ K.T)) @ U
    S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * U)
"""

# Triton reads annotations as device types, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlft.model.packing import Segments, to_device

CHUNK = 64
STRIP = 32  # a state's columns are independent, and a program carries so many through its span
SCAN = {"num_warps": 4, "num_stages": 2}  # with one stage, Triton 3.6 gives wrong results on Hopper
GRADIENTS = {"num_warps": 8}


def delta_rule(mixed: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments) -> Tensor:
    """`mixed` [tokens, heads, size] has all queries, all keys and all values. The gates are [tokens, value heads]."""
    return _DeltaRule.apply(mixed.contiguous(), log_decay.contiguous(), beta.contiguous(), segments)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments) -> Tensor:
        (tokens, heads), size = beta.shape, mixed.shape[2]
        ctx.tables = chunks, roots, branches = _tables(segments, CHUNK)
        ctx.shape, ctx.strip = ((mixed.shape[1] - heads) // 2, heads, size, CHUNK), min(STRIP, size)
        gates = log_decay.new_empty(len(chunks), heads, 2, CHUNK)
        inverses, states = (mixed.new_empty(len(chunks), heads, side, side) for side in (CHUNK, size))
        out, writes = (mixed.new_empty(tokens, heads, size) for _ in range(2))
        ends = log_decay.new_empty(len(roots), heads, size, size)
        _invert[len(chunks), heads](mixed, log_decay, beta, gates, inverses, chunks, *ctx.shape)
        for spans in roots, branches:
            _scan[size // ctx.strip, heads, len(spans)](
                mixed, gates, inverses, out, writes, states, ends, spans, int(spans is roots), *ctx.shape, ctx.strip,
                **SCAN,
            )  # fmt: skip
        ctx.save_for_backward(mixed, gates, inverses, writes, states)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (mixed, gates, inverses, writes, states), out_grad = ctx.saved_tensors, out_grad.contiguous()
        (chunks, roots, branches), (key_heads, heads, size, _) = ctx.tables, ctx.shape
        error_grads, state_grads, gradient = (torch.empty_like(each) for each in (writes, states, mixed))
        end_grads = gates.new_zeros(len(roots), heads, size, size)
        for spans in branches, roots:
            _scan_back[size // ctx.strip, heads, len(spans)](
                mixed, gates, inverses, out_grad, error_grads, state_grads, end_grads, spans, int(spans is roots),
                *ctx.shape, ctx.strip, **SCAN,
            )  # fmt: skip
        by_value_head = mixed.new_empty(len(mixed), 2 * key_heads, heads // key_heads, size)
        decay_grad, beta_grad = (gates.new_empty(len(mixed), heads) for _ in range(2))
        _gradients[len(chunks), heads](
            mixed, gates, writes, states, out_grad, error_grads, state_grads, by_value_head, gradient, decay_grad,
            beta_grad, chunks, *ctx.shape, **GRADIENTS,
        )  # fmt: skip
        torch.sum(by_value_head, 2, out=gradient[:, : 2 * key_heads])
        return gradient, decay_grad, beta_grad, None


@lru_cache(maxsize=2)  # the layers of a micro-batch share them
def _tables(segments: Segments, size: int) -> list[Tensor]:
    """Each chunk's start and length. Then the spans that share nothing, and the others, longest first.

    A span is its start, its length, its first chunk and the number of its root.
    """
    chunks: list[tuple[int, ...]] = []
    roots: list[tuple[int, ...]] = []
    branches: list[tuple[int, ...]] = []
    for start, length, _, shared in segments.spans:  # a prompt comes right before its samples
        (branches if shared else roots).append((start, length, len(chunks), len(roots) - bool(shared)))
        chunks += [(start + offset, min(size, length - offset)) for offset in range(0, length, size)]
    tables = chunks, roots, sorted(branches, key=lambda span: -span[1])
    return [to_device(torch.tensor(table, dtype=torch.int32), segments.device) for table in tables]


@triton.jit
def _block(tensor, start, length, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers into a tensor [tokens, WIDTH], and which of their rows exist."""
    rows = tl.arange(0, ROWS)[:, None]
    return tensor + start.to(tl.int64) * WIDTH + column + (rows * WIDTH + tl.arange(0, COLUMNS)[None, :]), rows < length


@triton.jit
def _read(tensor, start, length, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, inside = _block(tensor, start, length, column, WIDTH, ROWS, COLUMNS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _write(tensor, start, length, column, WIDTH: tl.constexpr, values):
    pointers, inside = _block(tensor, start, length, column, WIDTH, values.shape[0], values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def _square(tensor, index, column, SIDE: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to some columns of one of a tensor's square matrices."""
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, COLUMNS)[None, :]
    return tensor + index.to(tl.int64) * SIDE * SIDE + column + offsets


@triton.jit
def _columns(head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Where a value head's queries, keys and values begin."""
    key_head = head // (HEADS // KEY_HEADS)
    return key_head * SIZE, (KEY_HEADS + key_head) * SIZE, (2 * KEY_HEADS + head) * SIZE


@triton.jit
def _read_gates(gates, index, CHUNK: tl.constexpr):
    """G, its last value, and beta."""
    own = gates + index.to(tl.int64) * 2 * CHUNK
    return tl.load(own + tl.arange(0, CHUNK)), tl.load(own + CHUNK - 1), tl.load(own + CHUNK + tl.arange(0, CHUNK))


@triton.jit
def _distances(CHUNK: tl.constexpr):
    return tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]


@triton.jit
def _decays(logs, visible):
    return tl.exp(tl.where(visible, logs, -float("inf")))


@triton.jit
def _invert(
    mixed, log_decays, betas, gates, inverses, chunks,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Writes each chunk's G and beta, padded, and its T."""
    chunk, head, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    start, length, index = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1), chunk * HEADS + head
    g = tl.cumsum(tl.load(log_decays + (start + rows) * HEADS + head, rows < length, 0.0), 0)
    beta = tl.load(betas + (start + rows) * HEADS + head, rows < length, 0.0)
    tl.store(gates + index.to(tl.int64) * 2 * CHUNK + rows, g)
    tl.store(gates + index.to(tl.int64) * 2 * CHUNK + CHUNK + rows, beta)
    _, key_column, _ = _columns(head, KEY_HEADS, HEADS, SIZE)
    k = _read(mixed, start, length, key_column, (2 * KEY_HEADS + HEADS) * SIZE, CHUNK, SIZE)
    lower = tl.dot(k, k.T) * beta[:, None] * _decays(g[:, None] - g[None, :], _distances(CHUNK) > 0)
    # Each round joins pairs of inverted diagonal blocks. A power series would lose its precision on similar keys.
    apart = rows[:, None] ^ rows[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        inverse -= tl.dot(tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0)), inverse)
    tl.store(_square(inverses, index, 0, CHUNK, CHUNK), inverse)


@triton.jit
def _read_span(spans):
    fields = spans + 4 * tl.program_id(2)
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit(do_not_specialize=["is_root"])
def _scan(
    mixed, gates, inverses, out, writes, states, ends, spans, is_root,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Writes O, U and the state before each chunk."""
    WIDTH: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    column, head = tl.program_id(0) * STRIP, tl.program_id(1)
    first, tokens, first_chunk, root = _read_span(spans)
    query_column, key_column, value_column = _columns(head, KEY_HEADS, HEADS, SIZE)
    end = _square(ends, root * HEADS + head, column, SIZE, STRIP)
    state = tl.load(end, is_root == 0, 0.0)
    for step in range(tl.cdiv(tokens, CHUNK)):
        start, length, index = first + step * CHUNK, tokens - step * CHUNK, (first_chunk + step) * HEADS + head
        q = _read(mixed, start, length, query_column, WIDTH, CHUNK, SIZE)
        k = _read(mixed, start, length, key_column, WIDTH, CHUNK, SIZE)
        v = _read(mixed, start, length, value_column + column, WIDTH, CHUNK, STRIP)
        g, last, beta = _read_gates(gates, index, CHUNK)
        s = state.to(k.dtype)
        tl.store(_square(states, index, column, SIZE, STRIP), s)
        errors = beta[:, None] * (v - tl.exp(g)[:, None] * tl.dot(k, s))
        u = tl.dot(tl.load(_square(inverses, index, 0, CHUNK, CHUNK)), errors.to(k.dtype))
        scores = tl.dot(q, k.T) * _decays(g[:, None] - g[None, :], _distances(CHUNK) >= 0)
        o = tl.dot(scores.to(k.dtype), u.to(k.dtype), tl.exp(g)[:, None] * tl.dot(q, s))
        _write(writes, start, length, head * SIZE + column, HEADS * SIZE, u)
        _write(out, start, length, head * SIZE + column, HEADS * SIZE, o)
        state = tl.dot(k.T, (tl.exp(last - g)[:, None] * u).to(k.dtype), tl.exp(last) * state)
    tl.store(end, state, is_root == 1)


@triton.jit(do_not_specialize=["is_root"])
def _scan_back(
    mixed, gates, inverses, out_grads, error_grads, state_grads, end_grads, spans, is_root,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of what T multiplies, and of the state after each chunk."""
    WIDTH: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    column, head = tl.program_id(0) * STRIP, tl.program_id(1)
    first, tokens, first_chunk, root = _read_span(spans)
    query_column, key_column, _ = _columns(head, KEY_HEADS, HEADS, SIZE)
    end = _square(end_grads, root * HEADS + head, column, SIZE, STRIP)
    state_grad, steps = tl.load(end, is_root == 1, 0.0), tl.cdiv(tokens, CHUNK)
    for done in range(steps):
        step = steps - 1 - done
        start, length, index = first + step * CHUNK, tokens - step * CHUNK, (first_chunk + step) * HEADS + head
        q = _read(mixed, start, length, query_column, WIDTH, CHUNK, SIZE)
        k = _read(mixed, start, length, key_column, WIDTH, CHUNK, SIZE)
        o_grad = _read(out_grads, start, length, head * SIZE + column, HEADS * SIZE, CHUNK, STRIP)
        g, last, beta = _read_gates(gates, index, CHUNK)
        s_grad = state_grad.to(k.dtype)
        tl.store(_square(state_grads, index, column, SIZE, STRIP), s_grad)
        scores = tl.dot(k, q.T) * _decays(g[None, :] - g[:, None], _distances(CHUNK) <= 0)
        u_grad = tl.dot(scores.to(k.dtype), o_grad, tl.exp(last - g)[:, None] * tl.dot(k, s_grad))
        error_grad = tl.dot(tl.load(_square(inverses, index, 0, CHUNK, CHUNK)).T, u_grad.to(k.dtype))
        _write(error_grads, start, length, head * SIZE + column, HEADS * SIZE, error_grad)
        state_grad = tl.dot(q.T, (tl.exp(g)[:, None] * o_grad).to(k.dtype), tl.exp(last) * state_grad)
        state_grad = tl.dot(k.T, (-(beta * tl.exp(g))[:, None] * error_grad).to(k.dtype), state_grad)
    if is_root == 0:
        tl.atomic_add(end, state_grad, sem="relaxed")


@triton.jit
def _gradients(
    mixed, gates, writes, states, out_grads, error_grads, state_grads, by_value_head, gradients, decay_grads,
    beta_grads, chunks, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A token's G scales what its query and key read, and its inverse scales what its key writes."""
    WIDTH: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    chunk, head, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    start, length, index = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1), chunk * HEADS + head
    query_column, key_column, value_column = _columns(head, KEY_HEADS, HEADS, SIZE)
    g, last, beta = _read_gates(gates, index, CHUNK)
    decays = _decays(g[:, None] - g[None, :], _distances(CHUNK) >= 0)
    k = _read(mixed, start, length, key_column, WIDTH, CHUNK, SIZE)
    u = _read(writes, start, length, head * SIZE, HEADS * SIZE, CHUNK, SIZE)
    s = tl.load(_square(states, index, 0, SIZE, SIZE))

    o_grad = _read(out_grads, start, length, head * SIZE, HEADS * SIZE, CHUNK, SIZE)
    score_grads = (tl.dot(o_grad, u.T) * decays).to(k.dtype)
    q_grad = tl.dot(score_grads, k, tl.exp(g)[:, None] * tl.dot(o_grad, s.T))
    _write(by_value_head, start, length, head * SIZE, 2 * HEADS * SIZE, q_grad)
    q = _read(mixed, start, length, query_column, WIDTH, CHUNK, SIZE)
    g_grad = tl.sum(q_grad * q, 1)

    error_grad = _read(error_grads, start, length, head * SIZE, HEADS * SIZE, CHUNK, SIZE)
    _write(gradients, start, length, value_column, WIDTH, beta[:, None] * error_grad)
    beta_grad = tl.sum(error_grad.to(tl.float32) * _read(mixed, start, length, value_column, WIDTH, CHUNK, SIZE), 1)
    lower_grads = tl.where(_distances(CHUNK) > 0, -tl.dot(error_grad, u.T) * decays, 0.0)
    as_reader = tl.dot(lower_grads.to(k.dtype), k, -tl.exp(g)[:, None] * tl.dot(error_grad, s.T))
    reading = tl.sum(as_reader * k, 1)
    tl.store(beta_grads + (start + rows) * HEADS + head, beta_grad + reading, rows < length)

    s_grad = tl.load(_square(state_grads, index, 0, SIZE, SIZE))
    last_grad = tl.exp(last) * tl.sum(tl.sum(s_grad.to(tl.float32) * s, 1))
    as_writer = tl.exp(last - g)[:, None] * tl.dot(u, s_grad.T)
    last_grad += tl.sum(tl.sum(as_writer * k, 1))
    as_writer = tl.dot(score_grads.T, q, as_writer)
    as_writer = tl.dot((beta[:, None] * lower_grads).to(k.dtype).T, k, as_writer)
    _write(by_value_head, start, length, (HEADS + head) * SIZE, 2 * HEADS * SIZE, as_writer + beta[:, None] * as_reader)
    g_grad += beta * reading - tl.sum(as_writer * k, 1)
    later = tl.sum(tl.where(_distances(CHUNK) <= 0, g_grad[None, :], 0.0), 1)
    tl.store(decay_grads + (start + rows) * HEADS + head, later + last_grad, rows < length)

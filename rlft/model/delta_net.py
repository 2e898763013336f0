"""Gated DeltaNet over a packed micro-batch, in which each sample goes on from its shared prompt's state."""

import logging
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from rlft.hardware import runs_triton
from rlft.model.families import DeltaNet
from rlft.model.packing import Segments, Span, TokenHistory, joined

logger = logging.getLogger(__name__)

CHUNK = 64


def packed_delta_net(net: DeltaNet, hidden_states: Tensor, *, segments: Segments, **_: Any) -> Tensor:
    """In place of the stock module's forward."""
    module = net.module
    qkv, a, b = (layer(hidden_states) for layer in (module.in_proj_qkv, module.in_proj_a, module.in_proj_b))
    read = recur(net, qkv, a, b, segments)
    return module.out_proj(module.norm(read, module.in_proj_z(hidden_states).view_as(read)).flatten(2))


def recur(net: DeltaNet, qkv: Tensor, a: Tensor, b: Tensor, segments: Segments) -> Tensor:
    """What the queries read, [1, tokens, value heads, value size], from the products [1, tokens, width]."""
    module, history, qkv = net.module, segments.history(net.taps), qkv.squeeze(0)
    log_decay = -module.A_log.float().exp() * softplus(a.squeeze(0).float() + module.dt_bias)
    inputs = module.conv1d.weight.squeeze(1), log_decay, b.squeeze(0).float().sigmoid(), history, segments
    is_fast = runs_triton(qkv.device) and qkv.dtype != torch.float32 and net.key_size == net.value_size == 128
    is_fast = is_fast and _kernels_agree(replace(net, index=0, module=None), qkv.dtype, qkv.device)
    return (_with_kernels if is_fast else _with_torch)(net, qkv, *inputs)[None]


@cache
@torch.enable_grad()
def _kernels_agree(net: DeltaNet, dtype: torch.dtype, device: torch.device) -> bool:
    """Some releases of Triton miscompile kernels like these, and a wrong gradient would show nowhere else."""
    segments = Segments([Span(0, 70, 0, 0), Span(70, 130, 0, 70), Span(200, 9, 0, 70)], device)
    tokens, width = sum(segments.lengths), 2 * net.key_heads * net.key_size + net.value_heads * net.value_size
    generator, gates = torch.Generator().manual_seed(0), (tokens, net.value_heads)
    shapes = (tokens, width), (width, net.taps), gates, gates, (*gates, net.value_size)
    qkv, weight, a, b, upstream = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    leaves = [each.requires_grad_() for each in (qkv.to(dtype), weight.to(dtype), -a.exp() / 50, b.sigmoid())]
    results = []
    for function in _with_kernels, _with_torch:
        output = function(net, leaves[0], leaves[1], leaves[2], leaves[3], segments.history(net.taps), segments)
        results.append([each.float() for each in (output, *torch.autograd.grad(output, leaves, upstream.to(dtype)))])
    if all((got - wanted).norm() < 0.03 * wanted.norm() for got, wanted in zip(*results, strict=True)):
        return True
    logger.warning("Training will be slower: this release of Triton gives wrong DeltaNet kernels on this GPU.")
    return False


def _with_kernels(
    net: DeltaNet,
    qkv: Tensor,
    weight: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    history: TokenHistory,
    segments: Segments,
) -> Tensor:
    from rlft.model.kernels.convolution import convolve
    from rlft.model.kernels.delta_rule import delta_rule

    mixed = convolve(qkv.unflatten(1, (-1, net.key_size)), weight, history, net.key_heads)
    return delta_rule(mixed, log_decay, beta, segments)


def _with_torch(
    net: DeltaNet,
    qkv: Tensor,
    weight: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    history: TokenHistory,
    segments: Segments,
) -> Tensor:
    padded, taps = pad(qkv, (0, 0, 1, 0)), zip(history.sources + 1, weight.T.to(beta.dtype), strict=True)
    mixed = silu(torch.stack([padded.index_select(0, source) * factor for source, factor in taps]).sum(0))
    pairs, value = mixed.tensor_split([2 * net.key_heads * net.key_size], 1)
    pairs = pairs.unflatten(1, (2, net.key_heads, -1))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = pairs.repeat_interleave(net.value_heads // net.key_heads, 2).unbind(1)
    inputs = query * net.key_size**-0.5, key, value.unflatten(1, (net.value_heads, -1))
    return _delta_rule(segments, *inputs, log_decay[..., None], beta[..., None]).to(qkv.dtype)


def _delta_rule(segments: Segments, *inputs: Tensor) -> Tensor:
    """`inputs` are `_chunk`'s, as [tokens, heads, width]. Chunks at one depth in their samples run together."""
    rounds = defaultdict(list)  # of chunks: the token before each, its first token and its last
    for start, length, shared_start, shared in segments.spans:
        for depth, first in enumerate(range(start, start + length, CHUNK), -(-shared // CHUNK)):
            before = first - 1 if first > start else shared_start + shared - 1 if shared else None
            rounds[depth].append((before, first, min(first + CHUNK, start + length) - 1))
    in_order, (tokens, heads, key_size) = [rounds[depth] for depth in range(len(rounds))], inputs[0].shape
    chunks = [np.arange(first, last + 1) for each in in_order for _, first, last in each]
    index = joined([np.pad(each, (0, CHUNK - len(each)), constant_values=tokens) for each in chunks], segments.device)
    laid_out = (pad(each, (0, 0, 0, 0, 0, 1)).index_select(0, index).unflatten(0, (-1, CHUNK)) for each in inputs)
    parts = (each.transpose(1, 2).split([len(each) for each in in_order]) for each in laid_out)
    states: dict[int | None, Tensor] = {None: inputs[0].new_zeros(heads, key_size, inputs[2].shape[2])}
    outputs = []
    for own, *part in zip(in_order, *parts, strict=True):
        output, ends = _chunk(torch.stack([states[before] for before, _, _ in own]), *part)
        states.update(zip((last for _, _, last in own), ends, strict=True))
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs).flatten(0, 1).index_select(0, index.argsort()[:tokens])


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state. All are [chunks, heads, rows, width], and zeros change no state."""
    g = log_decay.cumsum(2)
    decays, last = (g - g.mT).tril().exp().tril(), g[:, :, -1:]
    errors = beta * (value - g.exp() * (key @ state))
    writes = torch.linalg.solve_triangular(beta * decays * (key @ key.mT), errors, upper=False, unitriangular=True)
    output = g.exp() * (query @ state) + (decays * (query @ key.mT)) @ writes
    return output, last.exp() * state + key.mT @ ((last - g).exp() * writes)

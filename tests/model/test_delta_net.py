"""Gated DeltaNet over a packed micro-batch, against its definition one token at a time."""

import pytest
import torch
from torch.nn.functional import conv1d, silu

from rlft.model import delta_net
from rlft.model.families import DeltaNet
from rlft.model.kernels import delta_rule
from rlft.model.packing import pack
from tests.model.test_attention import DEVICE, LONG_SHAPES
from tests.model.test_policy import make_rows

# Prompts and completions that are shorter than the convolution, and that end on a chunk's edge or beside it.
SHAPES = ((20, (2, 33, 16)), (1, (5,)), (3, (1, 4)), (17, (3,)))


def by_tokens(net, qkv, weight, log_decay, beta, _, segments):
    outputs = []
    for start, length, shared_start, shared in segments.spans:
        tokens = [*range(shared_start, shared_start + shared), *range(start, start + length)]
        mixed = silu(conv1d(qkv[tokens].T, weight[:, None], padding=net.taps - 1, groups=len(weight))).T
        heads = mixed.unflatten(1, (-1, net.key_size))
        *pair, values = heads.split([net.key_heads, net.key_heads, net.value_heads], 1)
        pair = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in pair)
        queries, keys = (each.repeat_interleave(net.value_heads // net.key_heads, 1)[:, :, None] for each in pair)
        state, read = qkv.new_zeros(net.value_heads, net.key_size, net.value_size), []
        for query, key, value, token in zip(queries, keys, values[:, :, None], tokens, strict=False):
            state = state * log_decay[token, :, None, None].exp()
            state = state + key.mT * beta[token, :, None, None] * (value - key @ state)
            read.append((query @ state)[:, 0] * net.key_size**-0.5)
        outputs += read[shared:]
    return torch.stack(outputs)


def errors(fast, reference, shapes, key_heads, value_heads, size, dtype, spread=1.0):
    """Of the output and each gradient, in the worst token. A small `spread` makes all keys alike."""
    segments, generator = pack(make_rows(shapes), DEVICE).segments, torch.Generator().manual_seed(0)
    net, tokens = DeltaNet(0, None, key_heads, value_heads, size, size, 4, 1e-6), sum(segments.lengths)
    width, gates = (2 * key_heads + value_heads) * size, (tokens, value_heads)
    qkv, common, weight, a, b, upstream = (
        torch.randn(shape, generator=generator).to(DEVICE, dtype)
        for shape in ((tokens, width), (width,), (width, 4), gates, gates, (*gates, size))
    )
    rates = torch.logspace(-3, 0.5, value_heads, device=DEVICE)  # from long memories to short ones
    inputs = spread * qkv + common, weight / 2, -rates * a.float().exp(), (1 + b.float()).sigmoid()

    def results(function, leaves):
        output = function(net, *(each.requires_grad_() for each in leaves), segments.history(4), segments)
        return output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))

    exact = results(reference, [each.double() for each in inputs])
    return [
        ((got - wanted).flatten(1).norm(dim=1).max() / wanted.flatten(1).norm(dim=1).max()).item()
        for got, wanted in zip(results(fast, inputs), exact, strict=True)
    ]


@pytest.mark.parametrize("chunk", [2, 16])
def test_chunks_in_torch_give_the_recurrence(monkeypatch, chunk):
    monkeypatch.setattr(delta_net, "CHUNK", chunk)
    assert max(errors(delta_net._with_torch, by_tokens, SHAPES, 2, 4, 8, torch.float32)) < 1e-5


@pytest.mark.skipif(DEVICE.type == "cuda", reason="for the interpreter: a GPU would round to TF32")
@pytest.mark.parametrize(("shapes", "key_heads", "size"), [(SHAPES, 1, 16), (((1, (18,)),), 2, 32)])
def test_the_kernels_give_the_recurrence(monkeypatch, shapes, key_heads, size):
    monkeypatch.setattr(delta_rule, "CHUNK", 16)
    monkeypatch.setattr(delta_rule, "STRIP", 16)
    assert max(errors(delta_net._with_kernels, by_tokens, shapes, key_heads, 2, size, torch.float32)) < 1e-5


@pytest.mark.parametrize("wrong", [None, 0, 1, 2, 3])
def test_kernels_with_one_wrong_gradient_are_not_used(monkeypatch, wrong):
    def kernels(net, *inputs):
        steeper = (1.1 * each - 0.1 * each.detach() if place == wrong else each for place, each in enumerate(inputs))
        return delta_net._with_torch(net, *steeper)

    monkeypatch.setattr(delta_net, "_with_kernels", kernels)
    net = DeltaNet(0, None, 1, 2, 8, 8, 4, 1e-6)
    assert delta_net._kernels_agree.__wrapped__(net, torch.float32, DEVICE) == (wrong is None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("value_heads", "dtype", "spread"),
    [(16, torch.bfloat16, 1.0), (32, torch.bfloat16, 1.0), (48, torch.bfloat16, 0.1), (16, torch.float16, 1.0)],
)
def test_half_precision_matches_float64_at_real_sizes(value_heads, dtype, spread):
    shapes = (*LONG_SHAPES, *SHAPES)
    found = errors(delta_net._with_kernels, delta_net._with_torch, shapes, 16, value_heads, 128, dtype, spread)
    assert delta_net._kernels_agree(DeltaNet(0, None, 16, value_heads, 128, 128, 4, 1e-6), dtype, DEVICE)
    assert max(found) < (0.04 if dtype == torch.bfloat16 else 0.006), found

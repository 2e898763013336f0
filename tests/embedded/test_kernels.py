"""Each kernel against plain torch: on a GPU if there is one, and else in Triton's interpreter."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import gelu, rms_norm, silu

from rlft.engines.embedded import sampler
from rlft.engines.embedded.paged import attention
from rlft.engines.embedded.paged.batch import IDLE, PagedBatch, TokenSpan
from rlft.engines.embedded.paged.cache import Context
from rlft.engines.embedded.paged.pool import AttentionPool, Heads
from rlft.engines.engine import Sampling

pytest.importorskip("triton")

from rlft.engines.embedded.fused import cutoff
from rlft.engines.embedded.fused.attention import attend
from rlft.engines.embedded.fused.linear import Linear, gated
from rlft.engines.embedded.fused.norm import add_and_norm
from rlft.engines.embedded.fused.sampler import sample

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
TRUNCATED = dict(top_k=200, top_p=0.9)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 70, 200), (130, 24, 48)])
@torch.no_grad()
def test_products_with_ragged_edges(rows, outputs, inputs):
    torch.manual_seed(0)
    x, (gate, up, *biased) = randn(rows, inputs), (nn.Linear(inputs, outputs, i > 1, DEVICE) for i in range(4))
    expected = torch.cat([layer(x) for layer in biased], 1) / 2
    for may_copy in True, False:
        parts = Linear(*biased, may_copy=may_copy)(x, 0.5)
        torch.testing.assert_close(parts.sum(0), expected, atol=1e-4, rtol=1e-4)
    for name, activated in ("silu", silu(gate(x))), ("gelu_pytorch_tanh", gelu(gate(x), approximate="tanh")):
        torch.testing.assert_close(gated(x, Linear(gate), Linear(up), name), activated * up(x), atol=1e-4, rtol=1e-4)


def test_add_and_norm():
    residual, parts, gain = randn(2, 72), randn(3, 2, 72), randn(72)
    expected = residual + parts.sum(0)
    normed = add_and_norm(residual, parts, gain, (0.1, 1.0), torch.float32)
    torch.testing.assert_close(residual, expected)
    torch.testing.assert_close(normed, rms_norm(expected, (72,), gain + 1, 0.1))


@pytest.mark.parametrize("decodes", [True, False])
@pytest.mark.parametrize(
    ("heads", "window", "softcap"),
    [
        (Heads(6, 1, 24, torch.float32), None, None),
        (Heads(2, 2, 16, torch.float32), 70, 2.0),
        *(
            pytest.param(Heads(*shape, torch.bfloat16), window, None, marks=pytest.mark.gpu)
            for *shape, window in [(12, 2, 128, None), (4, 1, 256, 70), (8, 1, 512, None), (16, 2, 64, 70)]
        ),
    ],
)
def test_attention_over_shared_and_own_pages(heads, window, softcap, decodes):
    pool = AttentionPool(heads, window, 64, DEVICE)
    pool.add_layer()
    pool.tensors[0] = randn(16, *pool.tensors[0].shape[1:]).to(heads.dtype)
    layout = [(140, [3, 1, 7]), (300, [3, 1, 2, 9, 8]), (128, [3, 1, 4]), (60, [5, 10]), (0, [6])]
    spans = [TokenSpan(Context(b"", 0, {pool: pages}), start, [0] * (1 if decodes else 5)) for start, pages in layout]
    batch, live = (PagedBatch.of(spans, decodes, 16, for_kernels) for for_kernels in (True, False))
    queries = randn(len(batch.tokens), heads.queries, heads.size).to(heads.dtype)
    scoring = attention.Scoring(2 / heads.size**0.5, softcap, softcap and randn(heads.queries))
    expected = attention.attend(queries[: len(live.tokens)], pool, 0, live, scoring)
    batch.positions[0], expected[0] = IDLE, 0
    out, tolerance = attend(queries, pool, 0, batch, scoring), 1e-4 if heads.dtype == torch.float32 else 0.03
    torch.testing.assert_close(out[: len(expected)], expected, atol=tolerance, rtol=0)
    assert not out[len(expected) :].any()
    if decodes and not window:  # the first two samples read the pages that they share together
        tiles = batch.tiles[pool][0].tolist()
        assert {first for first, count, _, page, *_ in tiles if count and page < 2 and first < 2} == {0}


@pytest.mark.parametrize(
    ("rows", "vocab", "options"),
    [
        (12, 260, {}),
        (12, 5000, {}),
        (3, 5000, TRUNCATED),
        *(pytest.param(24, 151_936, options, marks=pytest.mark.gpu) for options in ({}, dict(top_k=50), TRUNCATED)),
    ],
)
def test_the_sampling_kernels_pick_what_the_plain_sampler_does(rows, vocab, options):
    logits, sampling = 3 * randn(rows, vocab), Sampling(max_tokens=1, temperature=0.7, **options)
    logits[:, :150] = logits[:, -3:] = -torch.inf
    uniforms = torch.from_numpy(sampler.draw_uniforms(0, rows)).to(DEVICE)
    tokens, logprobs = sample(logits, uniforms, sampling)
    torch.testing.assert_close((tokens, logprobs), sampler.sample(logits, uniforms, sampling), atol=1e-5, rtol=1e-5)
    for extreme in (0.0, 1 - 2**-24):
        tokens, logprobs = sample(logits[:1], torch.full_like(uniforms, extreme), sampling)
        assert sampler.truncate((logits[:1] / 0.7).softmax(-1), sampling)[0, tokens] > 0


@given(
    values=st.lists(st.floats(-20, 20, width=32) | st.just(-torch.inf), max_size=30),
    top_k=st.sampled_from([0, 1, 3, 12, 1000]),
    top_p=st.sampled_from([1.0, 0.93, 0.41, 1e-6]),
    temperature=st.sampled_from([0.6, 30.0]),
)
def test_the_cutoff_keeps_what_a_sort_does(values, top_k, top_p, temperature):
    row = [*values, 0.0, *values[::3], -0.0]  # with ties, in several chunks
    logits = torch.tensor([row], device=DEVICE)
    sampling = Sampling(max_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p)
    with patch.multiple(cutoff, CHUNK=16, SLICE=8):
        cutoffs = cutoff.find_cutoffs(logits, sampling)
    probs = (logits.double() / temperature).softmax(-1)
    kept = probs if cutoffs is None else probs.where(logits >= cutoffs, 0)
    assert cutoffs is None or cutoffs.item() in row
    # Logits next to zero can differ and yet have one probability, which is a tie for the plain sampler.
    differs = (kept - sampler.truncate(probs, sampling)).abs() > 1e-12
    assert ((logits[differs] - (0 if cutoffs is None else cutoffs)).abs() < 1e-12).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{}, TRUNCATED])
def test_the_sampling_kernels_report_broken_logits(options):
    logits = randn(3, 260)
    logits[0, 5], logits[1], logits[2, 7] = torch.nan, torch.nan, torch.inf
    tokens, logprobs = sample(logits, torch.full((3, 2), 0.5, device=DEVICE), Sampling(max_tokens=1, **options))
    assert logprobs.isnan().all()
    assert ((tokens >= 0) & (tokens < 260)).all()

"""The fused decoder against the plain path: on a GPU if there is one, and else in Triton's interpreter."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from rlft.engines.embedded import EmbeddedEngine, sampler
from rlft.engines.embedded.batching import DecodeBatch
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.stock import CachedDecoder
from rlft.engines.engine import Sampling
from tests.embedded.helpers import STOPS, decode, gaps, ids, make_requests, with_lora
from tests.engines import generate, sync, under
from tests.tiny import SLIDING, make_model, make_tokenizer

pytest.importorskip("triton")

from rlft.engines.embedded.fused import cutoff, decoder
from rlft.engines.embedded.fused.attention import attend
from rlft.engines.embedded.fused.decoder import IDLE, FusedDecoder
from rlft.engines.embedded.fused.linear import add_and_norm, linear, swiglu
from rlft.engines.embedded.fused.model import is_supported
from rlft.engines.embedded.fused.sampler import sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRUNCATED = dict(top_k=200, top_p=0.9)
LLAMA3 = dict(rope_type="llama3", rope_theta=100.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
VARIANTS = {
    "llama": dict(attention_bias=True, rope_parameters=dict(LLAMA3, original_max_position_embeddings=16)),
    "mistral": {},
    "qwen2": dict(SLIDING, use_sliding_window=True),
    "qwen3": dict(hidden_size=200),  # wide enough to split its products
    "granite": {},
}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def make_uneven_model(family, dtype=torch.float32, **config):
    """Fresh norms are all ones and fresh biases zero, which would hide mistakes."""
    model = make_model(family, dtype, **{**VARIANTS.get(family, {}), **config})
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 70, 200), (130, 24, 48)])
def test_products_with_ragged_edges(rows, outputs, inputs):
    x, (weight, up), bias = randn(rows, inputs), randn(2, outputs, inputs) / 10, randn(outputs)
    torch.testing.assert_close(linear(x, weight, bias, 0.5).sum(0), (x @ weight.T + bias) / 2, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(swiglu(x, weight, up), silu(x @ weight.T) * (x @ up.T), atol=1e-4, rtol=1e-4)


def test_add_and_norm():
    residual, parts, gain = randn(2, 72), randn(3, 2, 72), randn(72)
    expected = residual + parts.sum(0)
    normed = add_and_norm(residual, parts, SimpleNamespace(weight=gain, variance_epsilon=0.1))
    torch.testing.assert_close(residual, expected)
    torch.testing.assert_close(normed, rms_norm(expected, (72,), gain, 0.1))


@pytest.mark.parametrize("window", [None, 70])
def test_attention_reads_the_shared_prompt_then_the_rows_own_slots(window):
    queries, cache = randn(3, 3, 16), randn(400, 2, 16)
    layout = [(229, 100, 7, 200), (100, 100, 7, 350), (IDLE, 0, 0, 0)]
    out = attend(queries, cache, torch.tensor(layout, dtype=torch.int32, device=DEVICE), 0.4, window)
    for row, (position, shared, shared_slot, own_slot) in enumerate(layout[:2]):
        seen = torch.cat([cache[shared_slot:][:shared], cache[own_slot:][: position - shared + 1]])[-(window or 0) :]
        expected = scaled_dot_product_attention(queries[row], seen[:, 0], seen[:, 1], scale=0.4)
        torch.testing.assert_close(out[row], expected.flatten(), atol=1e-4, rtol=1e-4)
    assert not out[2].any()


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
    uniforms = sampler.draw_uniforms([0], rows)[0].to(DEVICE)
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


@pytest.mark.parametrize("family", VARIANTS)
def test_each_family_matches_its_stock_forward(family, monkeypatch):
    monkeypatch.setattr(decoder, "MIN_BATCH", 1)
    model, requests = make_uneven_model(family), make_requests(lengths=(1, 13), group=1)
    assert is_supported(Forward(model))
    assert gaps(model, requests, decode(FusedDecoder, model, requests, Sampling(max_tokens=2))).max() < 1e-4


def test_rows_stop_and_leave_as_on_the_general_path(monkeypatch):
    for name, value in dict(MIN_BATCH=1, STEPS_PER_SYNC=2, PREFILL_TOKENS=10).items():
        monkeypatch.setattr(decoder, name, value)
    model, requests = (
        with_lora(make_uneven_model("qwen2", num_hidden_layers=1, layer_types=None)),
        make_requests(group=2),
    )
    sampling = Sampling(max_tokens=5, temperature=0.7, stop_token_ids=tuple(range(70)))
    completions = decode(FusedDecoder, model, requests, sampling)
    assert ids(completions) == ids(decode(CachedDecoder, model, requests, sampling))
    assert gaps(model, requests, completions, 0.7).max() < 1e-4
    assert {1, 5} < {len(tokens) for tokens in ids(completions)}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {}),
        ("lfm2", {}),
        ("llama", dict(hidden_act="gelu")),
        ("llama", dict(mlp_bias=True)),
        ("llama", dict(head_dim=24)),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", rope_theta=100.0, factor=2.0))),
    ],
)
def test_other_models_are_left_to_the_general_path(family, config):
    assert not is_supported(Forward(make_model(family, **config)))


def test_unmerged_adapters_are_left_to_the_general_path():
    assert not is_supported(Forward(with_lora(make_model(), use_dora=True)).merged())


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(top_p=0.8, top_k=20), dict(top_p=0.9), dict(temperature=0)])
def test_graphs_of_every_size_sample_what_the_general_path_does(options):
    model, requests = with_lora(make_uneven_model("qwen3")), make_requests(lengths=(1, 40, 150), group=20)
    sampling = Sampling(max_tokens=70, stop_token_ids=STOPS[:8], **options)
    engine = EmbeddedEngine(model, make_tokenizer())
    completions = generate(engine, requests, sampling)
    assert engine.decoder_type is FusedDecoder
    assert gaps(model, requests, completions).max() < 1e-3
    general = ids(decode(CachedDecoder, model, requests, sampling))
    assert sum(a != b for a, b in zip(ids(completions), general, strict=True)) <= 1  # rounding may move one


@pytest.mark.gpu
def test_segments_sample_what_one_batch_does(monkeypatch):
    monkeypatch.setattr(FusedDecoder, "shortest_segment", 20)
    model, requests = make_uneven_model("qwen3"), make_requests(lengths=(1, 9), group=8)
    sampling = Sampling(max_tokens=120, stop_token_ids=STOPS[:4])
    whole = decode(FusedDecoder, model, requests, sampling)
    budget = FusedDecoder(Forward(model)).memory(DecodeBatch.of(under(sampling, requests), 0)) - 1
    in_segments = decode(FusedDecoder, model, requests, sampling, budget)
    assert gaps(model, requests, in_segments).max() < 1e-3
    assert sum(a != b for a, b in zip(ids(in_segments), ids(whole), strict=True)) <= 1  # rounding may move one


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", torch.bfloat16), ("qwen2", torch.float16), ("qwen3_moe", torch.bfloat16)]
)
def test_half_precision_follows_updates_repeats_and_frees_its_memory(family, dtype):
    model, requests = make_uneven_model(family, dtype), make_requests(lengths=(5, 90), group=10)
    if not is_supported(Forward(model)):
        pytest.skip("fused experts need a Hopper GPU")
    engine, sampling = EmbeddedEngine(model, make_tokenizer()), Sampling(max_tokens=40, stop_token_ids=STOPS[:8])
    memory = []
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        sync(engine)
        completions = generate(engine, requests, sampling)
        assert engine.decoder_type is FusedDecoder
        assert generate(engine, requests, sampling) == completions
        assert gaps(model, requests, completions).mean() < 0.04
        memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert memory[2][0] == memory[1][0]
    assert memory[2][1] <= memory[1][1] + 2**21


@pytest.mark.gpu
def test_a_model_that_only_looks_like_llama_falls_to_the_general_path(caplog):
    model, requests = make_uneven_model("qwen3"), make_requests()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: -output)
    engine = EmbeddedEngine(model, make_tokenizer())
    assert gaps(model, requests, generate(engine, requests, Sampling(max_tokens=5))).max() < 1e-3
    assert engine.decoder_type is CachedDecoder
    assert "FusedDecoder fails" in caplog.text

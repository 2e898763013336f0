"""Whole models on the kernels: on a GPU if there is one, and else in Triton's interpreter, with tiny pages."""

from dataclasses import replace

import pytest
import torch

from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.paged import batch, runner, tiles
from rlft.engines.embedded.stock import CachedDecoder
from rlft.engines.engine import Sampling
from rlft.errors import RunError
from tests.embedded.helpers import (
    LONGROPE,
    STOPS,
    Watched,
    converse,
    decode,
    gaps,
    ids,
    make_requests,
    next_turn,
    paged,
    run,
    uneven,
    with_lora,
)
from tests.engines import generate, sync
from tests.tiny import SLIDING, make_model, make_tokenizer, make_wrapped

pytest.importorskip("triton")

from rlft.engines.embedded.fused import model as fused_model
from rlft.engines.embedded.fused.model import FusedModel, is_supported

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LENGTH, TOKENS, WINDOW = (150, 70, 70) if ON_GPU else (4, 3, 3)
LLAMA3 = dict(rope_type="llama3", rope_theta=100.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
DYNAMIC = dict(rope_type="dynamic", rope_theta=100.0, factor=2.0)
ONE_LAYER, WINDOWED = dict(num_hidden_layers=1), dict(sliding_window=WINDOW)
ONE_WINDOW = dict(ONE_LAYER | WINDOWED, layer_types=["sliding_attention"])
VARIANTS = {
    "llama": dict(ONE_LAYER, attention_bias=True, rope_parameters=dict(LLAMA3, original_max_position_embeddings=16)),
    "mistral": ONE_LAYER | WINDOWED,
    "qwen2": dict(ONE_WINDOW, use_sliding_window=True),
    "qwen3": dict(ONE_LAYER, hidden_size=200),  # wide enough to split its products
    "qwen3_moe": ONE_LAYER,
    "mixtral": dict(ONE_LAYER, num_local_experts=4),
    "granite": dict(ONE_LAYER, rope_parameters=DYNAMIC, max_position_embeddings=2 * (LENGTH + TOKENS) + 1),
    "gemma2": dict(ONE_WINDOW, _attn_implementation="eager"),
    "gemma3_text": WINDOWED,
    "gemma4": WINDOWED,
    "gemma4_moe": WINDOWED,
    "gemma4_unified": WINDOWED,
    "gpt_oss": ONE_WINDOW,
    "glm4_moe": dict(ONE_LAYER, first_k_dense_replace=0),
    "qwen3_5": {},
    "qwen3_5_moe": {},
}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each program, an idle one too."""
    if not ON_GPU:
        monkeypatch.setattr(batch, "padded_size", int)
        monkeypatch.setattr(tiles, "PROGRAMS_PER_PROCESSOR", 0.1)
        monkeypatch.setattr(fused_model, "KERNELS", replace(fused_model.KERNELS, page_tokens=2))


def make_uneven_model(family, dtype=torch.float32, **config):
    return uneven(make_model(family, dtype, **{**VARIANTS.get(family, {}), **config})).to(DEVICE)


@torch.no_grad()
def fused(model, **options):
    assert is_supported(Forward(model))
    return Watched(FusedModel(Forward(model)), **options)


@pytest.mark.parametrize("family", VARIANTS)
def test_each_family_matches_its_stock_forward_past_its_window_after_eviction_and_on_a_reused_prefix(family):
    model = make_uneven_model(family)
    assert converse(fused(model), model, LENGTH, TOKENS).max() < 1e-4


def test_a_state_survives_chunks_and_steps_past_a_stop(monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_TOKENS", 3)
    model, requests = uneven(make_wrapped("qwen3_5")).to(DEVICE), make_requests((5,), group=2)
    sampling = Sampling(
        max_tokens=3, stop_token_ids=tuple(ids(decode(CachedDecoder, model, requests, Sampling(max_tokens=1)))[0])
    )
    completions = run(scheduler := fused(model, steps=2), requests, sampling)
    assert list(map(len, ids(completions))) == [1, 3]
    requests.append(next_turn(requests[0], completions[0], added=()))
    completions += run(scheduler, requests[2:], Sampling(max_tokens=1))
    assert scheduler.read == 4
    assert gaps(model, requests, completions).max() < 1e-4


def test_adapters_that_are_not_merged_run_as_they_are():
    model = with_lora(make_uneven_model("qwen3"), use_dora=True, target_modules=["q_proj", "up_proj", "down_proj"])
    requests = make_requests((LENGTH,), group=1)
    assert gaps(model, requests, run(fused(model), requests, Sampling(max_tokens=TOKENS))).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("olmo2", dict(head_dim=24)),
        ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=2 * (LENGTH + TOKENS))),
    ],
)
def test_a_models_own_layers_run_on_the_attention_kernel(family, config):
    model = make_uneven_model(family, **config, **ONE_LAYER)
    scheduler = paged(model, fused_model.KERNELS)
    assert converse(scheduler, model, LENGTH, TOKENS).max() < 1e-4
    assert not ON_GPU or scheduler.runner.recorder.can_record


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("olmo2", {}),
        ("lfm2", {}),
        ("llama", dict(hidden_act="gelu")),
        ("llama", dict(mlp_bias=True)),
        ("llama", dict(head_dim=24)),
    ],
)
def test_other_models_are_left_to_their_own_layers(family, config):
    assert not is_supported(Forward(make_model(family, **config)))


def test_a_listed_family_that_fails_is_an_error_and_not_a_slow_run(monkeypatch):
    def refuse(*_):
        raise RuntimeError("the kernel does not compile")

    monkeypatch.setattr("rlft.engines.embedded.choice.runs_triton", lambda _: True)
    model = make_uneven_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: -output)
    with pytest.raises(RunError, match="log-probs are off"):
        generate(EmbeddedEngine(model, make_tokenizer()), make_requests(), Sampling(max_tokens=1))
    monkeypatch.setattr(fused_model, "attend", refuse)
    with pytest.raises(RuntimeError, match="does not compile"):
        generate(EmbeddedEngine(model, make_tokenizer()), make_requests(), Sampling(max_tokens=1))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(top_p=0.8, top_k=20), dict(temperature=0)])
def test_graphs_of_every_size_sample_what_the_models_own_cache_does(options):
    model, requests = with_lora(make_uneven_model("qwen3")), make_requests(lengths=(1, 40, 150), group=200)
    sampling = Sampling(max_tokens=70, stop_token_ids=STOPS[:8], **options)
    engine = EmbeddedEngine(model, make_tokenizer())
    completions = generate(engine, requests, sampling)
    assert engine.decoder_name == "fused"
    assert gaps(model, requests[::7], completions[::7]).max() < 1e-3
    general = ids(decode(CachedDecoder, model, requests, sampling))
    assert sum(a != b for a, b in zip(ids(completions), general, strict=True)) <= 4  # rounding may move a few


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "config"), [("qwen2", dict(SLIDING | WINDOWED, use_sliding_window=True)), ("qwen3_5", {})]
)
def test_a_small_cache_samples_what_a_large_one_does(family, config):
    model = uneven(make_model(family, **config)).to(DEVICE)
    requests = make_requests(lengths=(1, 90, 30), group=8)
    sampling = Sampling(max_tokens=300, stop_token_ids=STOPS[:1])
    whole, cramped = run(fused(model), requests, sampling), run(small := fused(model, budget=2**19), requests, sampling)
    assert small.evictions
    assert gaps(model, requests, cramped).max() < 1e-3
    assert sum(a != b for a, b in zip(ids(cramped), ids(whole), strict=True)) <= 1  # rounding may move one


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen2", torch.float16), *((each, torch.bfloat16) for each in ("qwen3_5_moe", "gpt_oss", "gemma4", "olmo2"))],
)
def test_half_precision_follows_updates_repeats_and_frees_its_memory(family, dtype):
    model, requests = make_uneven_model(family, dtype), make_requests(lengths=(5, 90), group=10)
    engine, sampling = EmbeddedEngine(model, make_tokenizer()), Sampling(max_tokens=40, stop_token_ids=STOPS[:8])
    memory = []
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        sync(engine)
        completions = generate(engine, requests, sampling)
        assert engine.decoder_name == ("paged" if family == "olmo2" else "fused")
        assert generate(engine, requests, sampling) == completions
        assert gaps(model, requests, completions).mean() < 0.04
        memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert memory[2][0] == memory[1][0]
    assert memory[2][1] <= memory[1][1] + 2**21

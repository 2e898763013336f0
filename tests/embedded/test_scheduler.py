"""The scheduler and its cache, on a model's own layers and plain attention."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.generation import Generation, advance
from rlft.engines.embedded.paged import attention
from rlft.engines.embedded.paged.batch import GATHERED_VALUES
from rlft.engines.embedded.paged.own_layers import can_page
from rlft.engines.embedded.stock import CachedDecoder
from rlft.engines.engine import Sampling
from tests.embedded.helpers import (
    SMALL_PAGES,
    STOPS,
    converse,
    decode,
    gaps,
    ids,
    make_requests,
    next_turn,
    paged,
    run,
    uneven,
)
from tests.engines import make_request, under
from tests.tiny import SLIDING, make_model, make_tokenizer

PAGE = SMALL_PAGES.page_tokens
LATENT = dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=8, head_dim=8)
MODELS = {
    **{name: {} for name in ("llama", "mistral", "qwen3_moe", "granite", "phi", "phi3", "gemma3_text", "gemma4")},
    **{name: {} for name in ("gpt2", "gpt_oss", "glm4_moe", "olmo2", "smollm3")},
    "gemma2": dict(_attn_implementation="eager"),
    "deepseek_v3": dict(LATENT, num_key_value_heads=4),  # its values are narrower than its keys
    "phimoe": dict(sliding_window=8, num_local_experts=4),  # only its mask knows of the window
}


@pytest.fixture(scope="module")
def model():
    return make_model("qwen2", **SLIDING, use_sliding_window=True)


def pages_in_use(pool):
    return len(pool.users) - 1 - len(pool.free)


@pytest.mark.parametrize("family", MODELS)
def test_own_layers_match_the_stock_forward_past_a_window_after_eviction_and_on_a_reused_prefix(family):
    model = uneven(make_model(family, **MODELS[family]))
    assert can_page(Forward(model))
    assert converse(paged(model), model, length=14, tokens=6).max() < 1e-4


@pytest.mark.parametrize("family", ["lfm2", "mamba", "qwen3_5", "llama4_text"])
def test_states_and_chunked_attention_are_not_paged(family):
    assert not can_page(Forward(make_model(family)))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    pages=st.sampled_from([0, 20, 40, 1000]),
    steps=st.sampled_from([1, 3]),
    chunk=st.sampled_from([5, 256]),
)
@torch.no_grad()
def test_samples_are_the_same_whenever_they_come_and_however_small_the_cache(model, seed, pages, steps, chunk):
    rng, tokenizer = random.Random(seed), make_tokenizer()
    sampling = Sampling(max_tokens=12, stop_token_ids=STOPS[:8], stop_words=("a", "e", "i", "o"))
    stem = rng.choices(range(4, 260), k=12)
    prompts = [stem[: rng.randint(0, 12)] + rng.choices([5, 6], k=rng.randint(1, 3)) for _ in range(3)]
    requests = under(sampling, [make_request(prompt, rng.getrandbits(63)) for prompt in prompts for _ in range(2)])
    scheduler = paged(model, budget=pages * PAGE * 256, steps=steps)
    scheduler.runner.prefill_tokens = chunk
    coming, generations = [Generation(request) for request in requests], []
    while coming or not all(each.finish_reason for each in generations):
        count = rng.randint(0, 4)
        generations, coming = generations + coming[:count], coming[count:]
        if unfinished := [each for each in generations if not each.finish_reason]:
            advance(scheduler, unfinished, tokenizer)
        if (first := next(iter(unfinished), None)) and first.finish_reason and len(generations + coming) < 8:
            coming += map(Generation, under(sampling, [next_turn(first.request, first.completion())]))
    requests, completions = [each.request for each in generations], [each.completion() for each in generations]
    assert ids(completions) == ids(decode(CachedDecoder, model, requests, sampling, tokenizer))
    assert gaps(model, requests, completions).max() < 1e-4
    scheduler.advance([])
    assert not scheduler.cache.make_room(dict.fromkeys(scheduler.cache.pools, 10**6))
    assert not any(map(pages_in_use, scheduler.cache.pools))


def test_a_full_cache_evicts_and_stays_within_its_budget(model):
    requests, sampling, budget = make_requests((2, 9), group=4), Sampling(max_tokens=30), 50 * PAGE * 256
    completions = run(scheduler := paged(model, budget=budget), requests, sampling)
    assert scheduler.evictions
    assert sum(tensor.nbytes for pool in scheduler.cache.pools for tensor in pool.tensors) <= budget
    assert ids(completions) == ids(run(paged(model), requests, sampling))


def test_a_window_frees_the_pages_behind_it(model):
    run(scheduler := paged(model), make_requests((2,), group=1), Sampling(max_tokens=60))
    windowed, full = scheduler.cache.pools
    assert len(windowed.users) - 1 <= 8 // PAGE + 1 and pages_in_use(full) == 16


def test_plain_attention_copies_few_pages_at_once_and_none_behind_a_window(model, monkeypatch):
    def gather(cache, table):
        shapes.append(table.shape)
        return real(cache, table)

    shapes, real, most = [], attention._gather, 30
    monkeypatch.setattr(attention, "_gather", gather)
    monkeypatch.setitem(GATHERED_VALUES, "cpu", most * PAGE * 64)
    requests = make_requests((3, 100, 2, 14), group=2)
    completions = run(paged(model, steps=3), requests, Sampling(max_tokens=6))
    assert gaps(model, requests, completions).max() < 1e-4
    assert max(spans * pages for spans, pages in shapes) <= most
    assert (6, 4) in shapes and (7, 4) in shapes  # the short samples together, and more of them under the window


def test_prompts_share_a_common_start():
    model, stem = make_model(), list(range(10, 10 + 3 * PAGE + 1))
    requests = [make_request([*stem, token, 5], seed) for token in (6, 7) for seed in range(3)]
    completions = run(scheduler := paged(model), requests, Sampling(max_tokens=1))
    assert scheduler.read == (3 * PAGE + 2) + 2
    assert pages_in_use(scheduler.cache.pools[0]) == 3 + len(requests)
    assert gaps(model, requests, completions).max() < 1e-4


def test_only_memory_limits_the_batch():
    model, requests = make_model(num_hidden_layers=1), make_requests((2,), group=600)
    run(scheduler := paged(model), requests, Sampling(max_tokens=1))
    assert len(scheduler.running) == 600


@torch.no_grad()
def test_a_waiting_sample_takes_the_place_of_one_that_ends(model):
    scheduler, requests = paged(model), make_requests((2,), group=4)
    scheduler.runner.most_rows, limits = 2, (9, 3, 3, 3)
    generations = [Generation(*under(Sampling(max_tokens=n), [r])) for r, n in zip(requests, limits, strict=True)]
    for _ in range(9):
        advance(scheduler, [each for each in generations if not each.finish_reason], None)
    assert all(each.finish_reason for each in generations)

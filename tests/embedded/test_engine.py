import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from rlft.engines.embedded import EmbeddedEngine, batching
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.stock import CachedDecoder, PlainDecoder
from rlft.engines.engine import Sampling
from rlft.errors import RunError
from tests.embedded.helpers import STOPS, decode, gaps, ids, make_requests, stock_logprobs, with_lora
from tests.engines import generate, make_request, sync, under
from tests.tiny import FAMILIES, SLIDING, VOCAB, make_model, make_tokenizer

TOKENIZER = make_tokenizer()
UNEVEN = Sampling(max_tokens=12, temperature=0.7, stop_token_ids=STOPS)
LINEAR_HEADS = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8)
MORE_FAMILIES = {
    "gpt2": {},
    "gpt_oss": dict(SLIDING, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_5_text": dict(LINEAR_HEADS, layer_types=["linear_attention", "full_attention"]),
    "mamba": {},
}


def sample(model, requests, sampling=UNEVEN):
    return generate(EmbeddedEngine(model, TOKENIZER), requests, sampling)


def record_input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_every_family_samples_from_its_own_distribution_on_a_cache(family):
    model, requests = make_model(family, **MORE_FAMILIES.get(family, {})), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    completions = generate(engine, requests, UNEVEN)
    assert engine.decoder_type is CachedDecoder
    assert gaps(model, requests, completions, UNEVEN.temperature).max() < 1e-4
    assert len({len(completion.token_ids) for completion in completions}) > 2


def test_a_model_that_ignores_padding_gets_the_plain_decoder(caplog):
    config = AutoConfig.for_model("rwkv", vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2)
    model, requests = AutoModelForCausalLM.from_config(config).eval(), make_requests(group=2)
    engine = EmbeddedEngine(model, TOKENIZER)
    completions = generate(engine, requests, UNEVEN)
    assert engine.decoder_type is PlainDecoder
    assert "Sampling will be slower" in caplog.text
    assert gaps(model, requests, completions, UNEVEN.temperature).max() < 1e-4


def test_a_silently_wrong_cache_is_noticed():
    model, requests = make_model(), make_requests(group=1)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True)
    engine = EmbeddedEngine(model, TOKENIZER)
    assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).max() < 1e-4
    assert engine.decoder_type is PlainDecoder


def test_samples_do_not_depend_on_order_split_or_decoder(monkeypatch):
    model, requests = make_model(), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    together = ids(generate(engine, requests, UNEVEN))
    assert len(set(map(tuple, together))) == len(requests)
    assert ids(generate(engine, requests[::-1], UNEVEN)) == together[::-1]
    assert ids(generate(engine, requests[:4], UNEVEN) + generate(engine, requests[4:], UNEVEN)) == together
    monkeypatch.setattr(batching, "MAX_ROWS", 2)
    assert ids(generate(engine, requests, UNEVEN)) == together
    assert ids(decode(PlainDecoder, model, requests, UNEVEN)) == together


def test_prompts_are_read_once_and_finished_rows_leave():
    model, requests = make_model(), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    assert generate(engine, [], UNEVEN) == []
    shapes = record_input_shapes(model)
    lengths = [len(tokens) for tokens in ids(generate(engine, requests, UNEVEN))]
    assert shapes == [(3, 13)] + [(sum(n > step for n in lengths), 1) for step in range(1, max(lengths))]


@pytest.mark.parametrize(("memory", "most_rows"), [(1, 1), (200_000, 8)])
def test_batches_follow_free_memory(monkeypatch, memory, most_rows):
    model, requests = make_model(), make_requests(lengths=(2, 3), group=8)
    engine = EmbeddedEngine(model, TOKENIZER)
    together = generate(engine, requests, UNEVEN)
    monkeypatch.setattr("rlft.engines.embedded.engine.free_bytes", lambda _: memory)
    shapes = record_input_shapes(model)
    assert ids(generate(engine, requests, UNEVEN)) == ids(together)
    assert most_rows / 2 <= max(rows for rows, _ in shapes) <= most_rows


class InSegments(CachedDecoder):
    shortest_segment = 2

    def memory(self, batch):
        return batch.rows * batch.sampling.max_tokens


@given(seed=st.integers(0, 99), budget=st.integers(8, 55), word_end=st.integers(2, 7))
@torch.no_grad()
def test_rows_without_room_for_their_whole_length_go_in_segments_and_sample_the_same(seed, budget, word_end):
    model, requests = make_model(num_hidden_layers=1), make_requests(lengths=(1, 2), group=2, seed=seed)
    free = decode(CachedDecoder, model, requests[:1], Sampling(max_tokens=word_end))[0].token_ids
    words = (TOKENIZER.decode(free[-2:]) or "none",)
    sampling = Sampling(max_tokens=14, stop_token_ids=STOPS[:15], stop_words=words)
    whole = batching.generate(InSegments(Forward(model)), under(sampling, requests), TOKENIZER, budget=56)
    shapes = record_input_shapes(model)
    in_segments = batching.generate(InSegments(Forward(model)), under(sampling, requests), TOKENIZER, budget)
    assert shapes[:2] == [(2, 2), (sum(len(tokens) > 1 for tokens in ids(whole)), 1)]  # all rows start together
    assert [(c.token_ids, c.finish_reason) for c in in_segments] == [(c.token_ids, c.finish_reason) for c in whole]
    assert gaps(model, requests, in_segments).max() < 1e-4


def test_a_batch_that_runs_out_of_memory_is_split():
    def run_out(_, args):
        if len(args[0]) > most_rows:
            raise torch.OutOfMemoryError

    model, requests = make_model(), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    together = ids(generate(engine, requests, UNEVEN))
    model.get_input_embeddings().register_forward_pre_hook(run_out)
    most_rows = 2
    assert ids(generate(engine, requests, UNEVEN)) == together
    most_rows = 0
    with pytest.raises(RunError, match="Out of memory"):
        generate(engine, requests, UNEVEN)


def test_longrope_switches_for_each_row_at_its_own_length():
    rope = dict(rope_type="longrope", rope_theta=100.0, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    model = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    requests, sampling = make_requests(lengths=(3, 13, 18), group=2), Sampling(max_tokens=8)
    engine = EmbeddedEngine(model, TOKENIZER)
    cached = generate(engine, requests, sampling)
    assert engine.decoder_type is CachedDecoder
    assert ids(cached) == ids(decode(PlainDecoder, model, requests, sampling))


def test_a_stop_token_is_kept_and_a_cut_reply_gets_no_ending():
    model, requests = make_model(), make_requests(group=6)
    free = ids(sample(model, requests, Sampling(max_tokens=4)))
    completions = sample(model, requests, Sampling(max_tokens=4, stop_token_ids=STOPS))
    for tokens, completion in zip(free, completions, strict=True):
        end = next((i + 1 for i, token in enumerate(tokens) if token in STOPS), None)
        assert completion.token_ids == tokens[:end]
        assert len(completion.logprobs) == len(completion.token_ids)
        assert completion.finish_reason == ("stop" if end else "length")
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}


def test_a_stop_word_ends_a_reply_with_the_token_that_completes_it():
    model, requests = make_model(), make_requests()
    free = ids(sample(model, requests, Sampling(max_tokens=12)))
    pairs = ((row, end) for row in range(len(free)) for end in range(4, 12))
    row, end = next((r, e) for r, e in pairs if TOKENIZER.decode(free[r][e - 2 : e]).isascii())
    word = TOKENIZER.decode(free[row][end - 2 : end])
    completions = sample(model, requests, Sampling(max_tokens=12, stop_words=("never sampled", word)))
    assert ids(completions) == [*free[:row], free[row][:end], *free[row + 1 :]]
    assert completions[row].finish_reason == "stop"


def test_truncation_shapes_the_samples_but_not_their_logprobs():
    model, requests = make_model(), make_requests()
    completions = sample(model, requests, Sampling(max_tokens=6, temperature=0.6, top_p=0.8, top_k=5))
    assert gaps(model, requests, completions, 0.6).max() < 1e-4
    for request, completion in zip(requests, completions, strict=True):
        best = stock_logprobs(model, request, completion).topk(5).indices
        assert (best == torch.tensor(completion.token_ids)[:, None]).any(1).all()


def test_temperature_zero_is_greedy():
    model, requests = make_model(), make_requests(group=1)
    completions = sample(model, requests, Sampling(max_tokens=6, temperature=0))
    assert gaps(model, requests, completions).max() < 1e-4
    for request, completion in zip(requests, completions, strict=True):
        assert completion.token_ids == stock_logprobs(model, request, completion).argmax(-1).tolist()


def test_the_models_generation_config_is_ignored():
    model = make_model()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.01)
    assert len(set(map(tuple, ids(sample(model, make_requests(lengths=(4,), group=5)))))) == 5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", dict(fan_in_fan_out=True)),
        ("qwen3_moe", {}),
        ("llama", dict(use_dora=True)),
        ("qwen2", dict(target_modules=["embed_tokens", "q_proj"], modules_to_save=["norm"])),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_lora_follows_every_update(family, options):
    model, requests = with_lora(make_model(family), **options), make_requests(group=1)
    engine = EmbeddedEngine(model, TOKENIZER)
    for _ in range(3):
        sync(engine)
        assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).max() < 1e-4
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
    assert engine.decoder_type is CachedDecoder


def test_lora_is_merged_into_a_copy():
    model, requests = with_lora(make_model(dtype=torch.bfloat16)), make_requests(group=1)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = EmbeddedEngine(model, TOKENIZER)
    assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).mean() < 0.1
    calls = []
    model.get_base_model().model.layers[0].mlp.up_proj.lora_A.default.register_forward_hook(lambda *_: calls.append(1))
    generate(engine, requests, UNEVEN)
    assert not calls
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_wide_layers_give_the_same_logprobs_and_are_left_as_they_were():
    model, requests = make_model("phi", intermediate_size=2048), make_requests()
    model.model.layers[0].mlp.fc1.bias.data.normal_()
    engine = EmbeddedEngine(model, TOKENIZER)
    assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).max() < 1e-4
    assert engine.decoder_type is CachedDecoder
    assert not any("forward" in vars(module) for module in model.modules())


def test_broken_weights_stop_the_run():
    model = make_model()
    engine = EmbeddedEngine(model, TOKENIZER)
    generate(engine, [], UNEVEN)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(engine, [make_request((4, 5), 0)], UNEVEN)

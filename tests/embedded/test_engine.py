from contextlib import closing
from dataclasses import replace
from itertools import chain

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from rlft.engines.embedded import EmbeddedEngine
from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.stock import CachedDecoder, PlainDecoder
from rlft.engines.engine import Sampling
from rlft.errors import RunError
from rlft.model.quantised import finish_loading
from rlft.runtime.event_loop import EventLoop
from tests.embedded.helpers import (
    LONGROPE,
    STOPS,
    decode,
    gaps,
    ids,
    make_requests,
    next_turn,
    stock_logprobs,
    with_lora,
)
from tests.engines import generate, make_request, sync, under
from tests.tiny import VOCAB, make_model, make_tokenizer, save_model

TOKENIZER = make_tokenizer()
UNEVEN = Sampling(max_tokens=12, temperature=0.7, stop_token_ids=STOPS)
STATEFUL = ["lfm2", "mamba", "qwen3_5"]


def sample(model, requests, sampling=UNEVEN):
    return generate(EmbeddedEngine(model, TOKENIZER), requests, sampling)


def record_input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize("family", ["llama", *STATEFUL])
def test_a_model_gets_the_paged_cache_unless_it_has_a_state(family, caplog):
    model, requests = make_model(family), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    completions = generate(engine, requests, UNEVEN)
    assert engine.decoder_name == ("cached" if family in STATEFUL else "paged")
    assert gaps(model, requests, completions, UNEVEN.temperature).max() < 1e-4
    assert len({len(completion.token_ids) for completion in completions}) > 2
    assert "Sampling will be slower" not in caplog.text


def test_a_model_that_ignores_padding_gets_the_plain_decoder(caplog):
    config = AutoConfig.for_model("rwkv", vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2)
    model, requests = AutoModelForCausalLM.from_config(config).eval(), make_requests(group=2)
    engine = EmbeddedEngine(model, TOKENIZER)
    completions = generate(engine, requests, UNEVEN)
    assert engine.decoder_name == "plain"
    assert "Sampling will be slower" in caplog.text
    assert gaps(model, requests, completions, UNEVEN.temperature).max() < 1e-4


def test_a_silently_wrong_cache_is_noticed():
    model, requests = make_model(), make_requests(group=1)
    forgotten = {"attention_mask": None, "position_ids": None}
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | forgotten), with_kwargs=True)
    engine = EmbeddedEngine(model, TOKENIZER)
    assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).max() < 1e-4
    assert engine.decoder_name == "plain"


def test_samples_do_not_depend_on_order_split_or_decoder():
    model, requests = make_model(), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    together = ids(generate(engine, requests, UNEVEN))
    assert len(set(map(tuple, together))) == len(requests)
    assert ids(generate(engine, requests[::-1], UNEVEN)) == together[::-1]
    assert ids(generate(engine, requests[:4], UNEVEN) + generate(engine, requests[4:], UNEVEN)) == together
    for decoder_type in CachedDecoder, PlainDecoder:
        assert ids(decode(decoder_type, model, requests, UNEVEN)) == together


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_prompts_are_read_once_and_finished_samples_leave(family):
    model, requests = make_model(family), make_requests()
    engine = EmbeddedEngine(model, TOKENIZER)
    assert generate(engine, [], UNEVEN) == []
    shapes = record_input_shapes(model)
    lengths = [len(tokens) for tokens in ids(generate(engine, requests, UNEVEN))]
    going = [sum(length > step for length in lengths) for step in range(max(lengths))]
    # The paged decoder leaves each prompt's last token to its samples.
    expected = [2 + 12, *going] if family == "llama" else [3 * 13, *going[1:]]
    assert [rows * tokens for rows, tokens in shapes] == expected


@pytest.mark.parametrize(("memory", "most_rows"), [(1, 1), (200_000, 8)])
def test_batches_on_the_models_own_cache_follow_free_memory(monkeypatch, memory, most_rows):
    model, requests = make_model("lfm2"), make_requests(lengths=(2, 3), group=8)
    engine = EmbeddedEngine(model, TOKENIZER)
    together = generate(engine, requests, UNEVEN)
    monkeypatch.setattr("rlft.engines.embedded.choice.free_bytes", lambda _: memory)
    shapes = record_input_shapes(model)
    assert ids(generate(engine, requests, UNEVEN)) == ids(together)
    assert most_rows / 2 <= max(rows for rows, _ in shapes) <= most_rows


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_samples_go_on_in_less_memory_after_it_ran_out(family):
    def run_out(_, args):
        calls.append(1)
        if len(calls) > 4 and args[0].numel() > most_tokens:
            raise torch.OutOfMemoryError

    model, requests, calls = make_model(family), make_requests(lengths=(1, 2), group=12), []
    engine, sampling = EmbeddedEngine(model, TOKENIZER), Sampling(max_tokens=6)
    together = ids(generate(engine, requests, sampling))
    model.get_input_embeddings().register_forward_pre_hook(run_out)
    most_tokens = 20
    assert ids(generate(engine, requests, sampling)) == together
    most_tokens = 0
    with pytest.raises(RunError, match="Out of memory"):
        generate(engine, requests, sampling)


def test_no_cache_outlives_the_weights_that_made_it():
    model, requests = make_model(), make_requests(lengths=(40,), group=2)
    engine = EmbeddedEngine(model, TOKENIZER)
    for _ in range(2):
        sync(engine)
        completions = generate(engine, requests, UNEVEN)
        assert gaps(model, requests, completions, UNEVEN.temperature).max() < 1e-4
        requests = [requests[0], next_turn(requests[1], completions[1])]
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)


def test_a_later_turn_reads_only_what_is_new():
    async def converse(request):
        completions = [await engine.generate(request)]
        second = replace(next_turn(request, completions[0]), sampling=UNEVEN)
        return [request, second], [*completions, await engine.generate(second)]

    model, requests = make_model(), under(UNEVEN, make_requests(lengths=(40, 50), group=2))
    engine = EmbeddedEngine(model, TOKENIZER)
    generate(engine, [], UNEVEN)
    shapes = record_input_shapes(model)
    with closing(EventLoop()) as loop:
        engine.finish(clients := loop.start(map(converse, requests)))
    asked, completions = (list(chain(*column)) for column in zip(*(each.result() for each in clients), strict=True))
    assert sum(tokens for _, tokens in shapes) == 39 + 49 + 2 * 4 + sum(map(len, ids(completions)))
    assert gaps(model, asked, completions, UNEVEN.temperature).max() < 1e-4


def test_longrope_switches_for_each_sample_at_its_own_length():
    model = make_model("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=32)
    requests, sampling = make_requests(lengths=(3, 25, 26, 34), group=2), Sampling(max_tokens=8)
    engine = EmbeddedEngine(model, TOKENIZER)
    completions, expected = generate(engine, requests, sampling), decode(PlainDecoder, model, requests, sampling)
    assert engine.decoder_name == "paged"  # for the samples that stay short of the switch
    assert ids(completions) == ids(expected)
    torch.testing.assert_close(*([each.logprobs for each in one] for one in (completions, expected)), atol=1e-4, rtol=0)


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
    assert engine.decoder_name == "paged"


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


def test_an_adapter_on_4_bit_weights_is_merged_into_plain_ones(tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "qwen2"), quantization_config=settings)
    finish_loading(base, torch.float32, was_stored_quantised=False)
    model, requests = with_lora(base), make_requests(group=1)
    assert type(Forward(model).merged().model.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    assert gaps(model, requests, sample(model, requests), UNEVEN.temperature).max() < 1e-4


def test_wide_layers_give_the_same_logprobs_and_are_left_as_they_were():
    model, requests = make_model("phi", intermediate_size=2048), make_requests(group=5)  # above and below 10 a step
    model.model.layers[0].mlp.fc1.bias.data.normal_()
    engine = EmbeddedEngine(model, TOKENIZER)
    assert gaps(model, requests, generate(engine, requests, UNEVEN), UNEVEN.temperature).max() < 1e-4
    assert engine.decoder_name == "paged"
    assert not any("forward" in vars(module) for module in model.modules())


def test_broken_weights_stop_the_run():
    model = make_model()
    engine = EmbeddedEngine(model, TOKENIZER)
    generate(engine, [], UNEVEN)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(engine, [make_request((4, 5), 0)], UNEVEN)

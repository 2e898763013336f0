import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

from rlft.model.weights import adapter_weights, breaks_tie, linear_adapter_rank, policy_weights
from tests.tiny import make_model


def with_lora(model, **config):
    config = {"target_modules": "all-linear", "r": 4, "lora_alpha": 12, "init_lora_weights": False, **config}
    return get_peft_model(model, LoraConfig(**config))


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "phi", "lfm2"])
def test_weights_are_those_of_a_checkpoint(family, tmp_path):
    model = make_model(family)
    torch.testing.assert_close(dict(policy_weights(model)), saved(model, tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize(
    "family, config",
    [
        ("qwen2", {"use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"use_dora": True}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_merging_agrees_with_peft(family, config, tmp_path):
    model = with_lora(make_model(family), **config)
    expected = saved(copy.deepcopy(model).merge_and_unload(), tmp_path)
    model.add_adapter("reference", LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    torch.testing.assert_close(dict(policy_weights(model)), expected)


def test_base_weights_never_drift():
    model = with_lora(make_model(dtype=torch.bfloat16))
    before = copy.deepcopy(model.state_dict())
    for _ in range(100):
        assert {tensor.dtype for _, tensor in policy_weights(model)} == {torch.bfloat16}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_base_can_be_read_without_its_adapter():
    base = dict(policy_weights(with_lora(make_model()), merge=False))
    torch.testing.assert_close(base, make_model().state_dict(), rtol=0, atol=0)


def test_only_linear_adapters_have_a_rank_for_engines():
    assert linear_adapter_rank(with_lora(make_model(), rank_pattern={"o_proj": 6})) == 6
    assert linear_adapter_rank(with_lora(make_model(), target_modules=["q_proj", "embed_tokens"])) == 0
    assert linear_adapter_rank(make_model()) == 0


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_an_adapted_embedding_parts_from_its_tied_head():
    assert not breaks_tie(with_lora(make_model("qwen2")))
    model = with_lora(make_model("qwen2"), target_modules=["embed_tokens"])
    weights = dict(policy_weights(model))
    assert breaks_tie(model)
    assert not torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


def test_adapter_weights_carry_their_scale():
    model = with_lora(make_model())
    expected = {name: x * (3 if "lora_B" in name else 1) for name, x in get_peft_model_state_dict(model).items()}
    torch.testing.assert_close(dict(adapter_weights(model)), expected)

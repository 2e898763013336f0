"""Whole steps on models whose shape a trainer can trip over."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import rlft
from rlft.arguments.model import ModelArguments
from rlft.model.loading import stop_token_ids
from tests.tiny import END, EOS, SHAPE, SLIDING, VOCAB, make_tokenizer, save_model
from tests.trainer.runs import options, read_log, trainer_for

EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
PER_LAYER = dict(SLIDING, vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8, global_head_dim=32)
DELTA_NET = dict(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
TEXT = {
    "gemma4_text": PER_LAYER,
    "llama4_text": dict(EXPERTS, intermediate_size_mlp=64),
    "phimoe": EXPERTS,
    "mixtral": dict(EXPERTS, output_router_logits=True),
    "glm4_moe": dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "mamba": dict(state_size=4),
}
MULTIMODAL = {
    "gemma3": (SLIDING, dict(num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14)),
    "qwen3_5": (DELTA_NET, dict(depth=1, num_heads=2, out_hidden_size=64)),
}


def save_family(folder, family):
    if family in TEXT:
        return save_model(folder, family, **TEXT[family])
    text, vision = MULTIMODAL[family]
    vision = dict(vision, hidden_size=32, intermediate_size=32)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=SHAPE | text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", [*TEXT, *MULTIMODAL])
def test_a_family_trains_with_the_default_adapter_and_goes_on_from_it(tmp_path, family, capsys):
    model = save_family(tmp_path / "model", family)
    settings = dict(tuner_type="lora", max_steps=2, max_completion_length=4)
    rlft.rlhf(**options(model, tmp_path, dry_run=True, **settings))
    adapter = rlft.rlhf(**options(model, tmp_path, **settings)).checkpoint
    rlft.rlhf(**options(model, tmp_path / "again", adapters=[str(adapter)], **settings))
    for folder in tmp_path, tmp_path / "again":
        first, second = read_log(folder / "run")
        assert first["kl"] < 1e-9 < second["kl"] and second["rollout/logprob_gap"] < 1e-4
    assert "slower" not in capsys.readouterr().err


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_vision_tower_is_left_as_it_was(tmp_path, tuner):
    model = save_family(tmp_path / "model", "gemma3")
    with trainer_for(options(model, tmp_path, tuner_type=tuner, max_completion_length=4)) as trainer:
        trainer.train()
        trained = [name for name, p in trainer.backend.policies["policy"].model.named_parameters() if p.requires_grad]
    assert trained and all("language_model" in name for name in trained)
    before, after = (AutoModelForCausalLM.from_pretrained(path).model for path in (model, tmp_path / "run" / "last"))
    torch.testing.assert_close(after.vision_tower.state_dict(), before.vision_tower.state_dict(), atol=0, rtol=0)


def test_a_stop_token_that_only_the_outer_config_declares_is_honoured(tmp_path):
    model = save_family(tmp_path, "gemma3")
    config = AutoConfig.from_pretrained(model)
    config.eos_token_id = END
    config.save_pretrained(model)
    assert stop_token_ids(ModelArguments(model=model), make_tokenizer()) == (EOS, END)


def test_rwkv_is_saved_without_the_scaling_of_its_eval_mode(tmp_path):
    model = save_model(tmp_path / "model", "rwkv", rescale_every=1)
    saved = rlft.rlhf(**options(model, tmp_path, learning_rate=0, max_completion_length=2)).checkpoint
    before, after = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (model, saved))
    torch.testing.assert_close(after, before)

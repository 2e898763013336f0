"""The packed update of families with more than Llama's layer, as they ship, against their stock forward."""

import copy

import pytest
import torch

from rlft.arguments.model import ModelArguments
from rlft.arguments.optimization import PerformanceArguments
from rlft.model import delta_net, experts
from rlft.model.loading import load_model
from rlft.model.policy import Policy
from tests.model.test_attention import LONG_SHAPES
from tests.model.test_policy import (
    DEVICE,
    assert_fused_matches_plain,
    assert_matches_plain,
    make_rows,
    plain_logprobs,
    probe,
    probe_loss,
    take_gradients,
    with_adapter,
)
from tests.tiny import VARIANTS, WRAPPERS, make_model, make_wrapped
from tests.trainer.runs import relative_error

TEXT = {name: (make_model, name) for name in VARIANTS}
MULTIMODAL = {f"multimodal {name}": (make_wrapped, name) for name in WRAPPERS}


def make(name, **config):
    """With values in place of the constants that would hide a mix-up. gpt-oss's experts reach their limit."""
    build, kind = (TEXT | MULTIMODAL).get(name, (make_model, name))
    model = build(kind, **config).to(DEVICE)
    model.set_attn_implementation("eager")
    for key, tensor in model.state_dict().items():
        if key.endswith(("layer_scalar", "scale", "sinks", "correction_bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif key.endswith("gate_up_proj_bias"):
            tensor += 4 * torch.randn_like(tensor)
        elif key.endswith("A_log"):  # or a state would last for one token
            tensor -= 4
        elif key.endswith("k_norm.weight") and "gemma4" in name:  # which has no other scale on its scores
            tensor *= len(tensor) ** -0.5
    return model


@pytest.mark.parametrize("name", TEXT | MULTIMODAL)
def test_the_packed_gradient_is_the_stock_one(monkeypatch, name):
    monkeypatch.setattr(delta_net, "CHUNK", 8)
    policy = Policy(make(name), DEVICE, PerformanceArguments())
    assert policy.packed
    assert_matches_plain(policy, 1e-4)


@pytest.mark.parametrize("name", TEXT)
def test_fused_layers_give_the_stock_gradient(name):
    assert_fused_matches_plain(make(name), summing=True)


@pytest.mark.parametrize("name", ["multimodal qwen3_5", "multimodal gemma4", "multimodal gemma3", "gpt_oss"])
def test_fused_layers_give_it_with_lora_and_checkpointing(name):
    assert_fused_matches_plain(with_adapter(make(name)), checkpointing=True)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe"])
def test_fused_layers_give_it_when_padded(name):
    assert_fused_matches_plain(make(name), packed=False)


def test_a_config_that_asks_for_router_logits_adds_no_loss():
    assert_fused_matches_plain(make("qwen3_5_moe", output_router_logits=True), checkpointing=True)


@pytest.mark.parametrize("stale", [False, True])
def test_an_expert_without_tokens_gets_no_gradient(monkeypatch, stale):
    """`stale` imitates what torch's grouped product does on Blackwell."""

    def faulty(rows, matrices, offs):
        matrices = matrices.clone()
        matrices.register_hook(lambda gradient: gradient.index_fill(0, idle, torch.nan))
        return torch.nn.functional.grouped_mm(rows, matrices, offs=offs)

    if stale:
        monkeypatch.setattr(experts, "grouped_mm", faulty)
        monkeypatch.setattr(experts, "gpu_generation", lambda _: 10)
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    module, idle = make("qwen3_moe", dtype=dtype).model.layers[0].mlp.experts, torch.tensor([0, 2], device=DEVICE)
    hidden, weights = (torch.rand(5, width, dtype=dtype, device=DEVICE) for width in (64, 2))
    inputs = hidden, idle.repeat(5, 1) + 1, weights
    module(*inputs).square().sum().backward()
    expected = take_gradients(module)
    experts.mix_experts(module, "silu", *inputs).square().sum().backward()
    actual = take_gradients(module)
    assert not any(gradient[idle.cpu()].any() for gradient in actual.values())
    assert relative_error(actual, expected) < (0.03 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("name", ["multimodal gemma4", "multimodal qwen3_5_moe"])
def test_fused_layers_give_it_with_qlora(tmp_path, name):
    make(name).save_pretrained(tmp_path)
    model = load_model(ModelArguments(model=str(tmp_path), quant_method="bnb", torch_dtype="float32"), DEVICE)
    assert_fused_matches_plain(with_adapter(model), checkpointing=True, summing=True)


# Real heads. Every token takes every expert, so that rounding flips no choice.
DELTA_NET = dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128)
WIDE = {
    "gemma2": dict(head_dim=256, sliding_window=100),
    "multimodal gemma3": dict(head_dim=256, sliding_window=100),
    "multimodal gemma4": dict(head_dim=256, global_head_dim=512, sliding_window=100),
    "gemma4_moe": dict(head_dim=256, global_head_dim=512, sliding_window=100, top_k_experts=4),
    "gpt_oss": dict(head_dim=64, sliding_window=128, num_experts_per_tok=4),
    "glm4_moe": dict(head_dim=128, num_experts_per_tok=4),
    "multimodal qwen3_5": DELTA_NET,
    "qwen3_5_moe": dict(DELTA_NET, num_experts_per_tok=4),
    "qwen3_moe": dict(head_dim=128, num_experts_per_tok=4),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDE)
def test_bfloat16_is_as_close_to_float32_as_in_the_stock_forward(name):
    model, samples = make(name, dtype=torch.bfloat16, **WIDE[name]), make_rows(LONG_SHAPES)
    gradients = []
    for stock in copy.deepcopy(model).float(), model:
        probe(plain_logprobs(stock, samples)).backward()
        gradients.append(take_gradients(stock))
    exact, rounded = gradients
    policy = Policy(model, DEVICE, PerformanceArguments())
    assert policy.packed and policy.fused
    for checkpointing in False, True:
        policy.learn(samples, probe_loss, checkpointing=checkpointing)
        actual = take_gradients(model)
        print(name, relative_error(actual, exact), relative_error(rounded, exact))
        assert relative_error(actual, exact) < 1.5 * relative_error(rounded, exact)
        for key, wanted in exact.items():
            assert (actual[key] - wanted).norm() <= 3 * (rounded[key] - wanted).norm() + 0.05 * wanted.norm(), key

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.optimization import PerformanceArguments
from rlft.data.sample import Prefix, Sample
from rlft.errors import UserError
from rlft.loss import LossOutput
from rlft.model.families import known_families
from rlft.model.linear import AdaptedProduct
from rlft.model.loading import find_device, load_model
from rlft.model.lora import adapter_parameters, make_trainable
from rlft.model.policy import Policy
from tests.tiny import FAMILIES, SLIDING, VARIANTS, VOCAB, WRAPPERS, make_model, save_model
from tests.trainer.runs import relative_error

DEVICE = find_device()
TEMPERATURE = 0.7
PACKABLE = {name for name, family in known_families().items() if family.packs}
FUSABLE = {name for name, family in known_families().items() if family.fuses}
OTHERS = {
    "mixtral": dict(num_local_experts=4, sliding_window=8),
    "smollm3": dict(no_rope_layer_interval=2),
    "gpt2": dict(n_embd=64, n_layer=2, n_head=4),
    "gpt_oss": dict(SLIDING, num_local_experts=4, num_experts_per_tok=2),
    "cohere": dict(logit_scale=0.3),
    "mamba": dict(state_size=4),
}
WINDOWED = dict(SLIDING, use_sliding_window=True)
CASES = [
    *[(family, {}) for family in FAMILIES],
    *OTHERS.items(),
    ("qwen2", WINDOWED),
    ("qwen3", WINDOWED),
    ("smollm3", WINDOWED),
    ("qwen3_moe", dict(sliding_window=8, use_sliding_window=True)),
    ("phi3", dict(sliding_window=8)),
]


def make_rows(shapes=((13, (9, 20, 1)), (1, (5,)), (4, (17, 3))), seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for prompt_length, lengths in shapes:
        prompt = tuple(torch.randint(VOCAB, (prompt_length,), generator=generator).tolist())
        for length in lengths:
            mask = torch.rand(length, generator=generator) < 0.8
            rows.append(
                Sample.of(Prefix.of(prompt), torch.randint(VOCAB, (length,), generator=generator).numpy(), mask.numpy())
            )
    return rows


def plain_logprobs(model, rows):
    """Each row alone through the model's own forward, with logits at position t scored against token t + 1."""
    scores = []
    for row in rows:
        ids = torch.tensor([*row.prefix.token_ids, *row.token_ids.tolist()], device=DEVICE)
        logprobs = (model(input_ids=ids[None]).logits[0, :-1].float() / TEMPERATURE).log_softmax(-1)
        scores.append(logprobs.gather(1, ids[1:, None])[len(row.prefix.token_ids) - 1 :, 0][row.loss_mask])
    return torch.cat(scores)


def probe(logprobs):
    return (logprobs * torch.linspace(-1, 2, len(logprobs), device=DEVICE)).sum()


def probe_loss(hidden, head, targets):
    logits = torch.nn.functional.linear(hidden, head.weight, head.bias).float() * head.scale
    logits = head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return LossOutput(probe(logprobs), logprobs, logprobs, {})


def take_gradients(model):
    gradients = {name: p.grad.float().cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def assert_matches_plain(policy, tolerance, plain=None, checkpointing=False):
    rows, plain = make_rows(), plain or policy.model
    expected = plain_logprobs(plain, rows)
    probe(expected).backward()
    expected_gradients = take_gradients(plain)
    assert (policy.score(rows, TEMPERATURE)[0] - expected).abs().mean() < tolerance
    policy.learn(rows, probe_loss, checkpointing=checkpointing)
    assert relative_error(take_gradients(policy.model), expected_gradients) < tolerance


def test_every_fast_family_is_tested():
    assert {family for family, _ in CASES} | {kind for kind, _ in VARIANTS.values()} | set(
        WRAPPERS
    ) >= PACKABLE | FUSABLE


@pytest.mark.parametrize(("family", "config"), CASES)
def test_scores_and_gradients_match_a_plain_forward(family, config):
    model = make_model(family, **config).to(DEVICE)
    model.set_attn_implementation("eager")
    policy = Policy(model, DEVICE, PerformanceArguments())
    assert policy.packed == (family in PACKABLE)
    assert_matches_plain(policy, 1e-4)


def assert_fused_matches_plain(model, packed=True, checkpointing=False, summing=False):
    """On few tokens, since a CPU interprets the kernels."""
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # they start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    policy = Policy(model, DEVICE, PerformanceArguments(padding_free=packed))
    policy.choose_path(policy.packed, fused=True)
    rows = make_rows(((6, (2, 5)),))
    probe(plain_logprobs(model, rows)).backward()
    expected = take_gradients(model)
    sums = {parameter: torch.zeros_like(parameter) for parameter in model.parameters() if parameter.requires_grad}
    policy.learn(rows, probe_loss, checkpointing=checkpointing, sums=sums if summing else None)
    for parameter, total in sums.items():
        parameter.grad = total if parameter.grad is None else total + parameter.grad
    for name, gradient in take_gradients(model).items():
        assert (gradient - expected[name]).norm() < 1e-4 * expected[name].norm() + 1e-5, name


@pytest.mark.parametrize(("family", "config"), [case for case in CASES if case[0] in FUSABLE])
def test_fused_layers_match_a_plain_forward(family, config):
    assert_fused_matches_plain(make_model(family, **config).to(DEVICE), summing=True)


@pytest.mark.parametrize(
    ("tuner", "options"),
    [
        (None, {}),
        (None, dict(checkpointing=True, summing=True)),
        (None, dict(packed=False)),
        (TunerArguments(), {}),
        (TunerArguments(lora_alpha=7), dict(checkpointing=True, summing=True)),
        (TunerArguments(target_modules=("v_proj", "up_proj")), dict(summing=True)),
    ],
)
def test_fused_layers_match_however_they_are_trained(tuner, options):
    model = make_model("llama", attention_bias=True, mlp_bias=True).to(DEVICE)
    assert_fused_matches_plain(with_adapter(model, tuner) if tuner else model, **options)


def test_fused_layers_leave_linear_layers_of_other_kinds_to_their_own_forward():
    config = LoraConfig(target_modules=["k_proj", "down_proj"], use_dora=True, init_lora_weights=False)
    assert_fused_matches_plain(get_peft_model(make_model().to(DEVICE), config).eval(), summing=True)


@pytest.mark.parametrize("target", ["up_proj", "q_proj"])
def test_a_linear_layer_keeps_a_forward_that_was_set_on_it(target):
    """As compressed-tensors sets one, under an adapter or beside it."""
    model = make_model().to(DEVICE)
    layer = model.model.layers[1].mlp.up_proj
    layer.forward = lambda inputs: torch.nn.functional.linear(inputs.clamp(-1, 1), layer.weight)
    assert_fused_matches_plain(with_adapter(model, TunerArguments(target_modules=(target,))))


def test_rounding_a_pass_up_changes_nothing():
    policy = Policy(with_adapter(make_model("mistral").to(DEVICE)), DEVICE, PerformanceArguments())
    policy.length_multiple = 64
    assert_matches_plain(policy, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma3_text", "granite", "phi"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_attention_and_fused_layers_match_in_half_precision(family, dtype):
    model = make_model(family, dtype).to(DEVICE)
    exact = make_model(family).to(DEVICE)
    exact.load_state_dict(model.state_dict())
    policy = Policy(model, DEVICE, PerformanceArguments())
    assert policy.packed and policy.fused == (family in FUSABLE)
    assert_matches_plain(policy, 0.05 if dtype == torch.bfloat16 else 0.01, plain=exact)


def with_adapter(model, tuner=None):
    model = make_trainable(model, tuner or TunerArguments(), seed=0)
    for parameter in adapter_parameters(model, "default"):
        torch.nn.init.normal_(parameter, std=0.05)
    return model


@pytest.mark.parametrize("padding_free", [True, False])
@pytest.mark.parametrize("checkpointing", [True, False])
def test_lora_and_checkpointing_match_a_plain_forward(padding_free, checkpointing):
    model = with_adapter(make_model("qwen2").to(DEVICE))
    policy = Policy(model, DEVICE, PerformanceArguments(padding_free=padding_free))
    assert_matches_plain(policy, 1e-4, checkpointing=checkpointing)


def test_qlora_has_the_gradient_of_its_dequantised_model(model_dir):
    args = ModelArguments(model=model_dir, quant_method="bnb", torch_dtype="float32")
    quantised, plain = (
        make_trainable(model, TunerArguments(), seed=0)
        for model in (load_model(args, DEVICE), load_model(args, DEVICE).dequantize())
    )
    assert_matches_plain(Policy(quantised, DEVICE, PerformanceArguments()), 1e-4, plain=plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("lora", [True, False])
def test_linear_layers_add_autograds_gradient_to_their_sums(dtype, checkpointing, lora):
    model = make_model("qwen2", dtype).to(DEVICE)
    model = with_adapter(model) if lora else model
    policy = Policy(model, DEVICE, PerformanceArguments())
    policy.learn(make_rows(), probe_loss, loss_scale=2)
    expected = take_gradients(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    sums = {parameter: torch.zeros_like(parameter, dtype=torch.float32) for parameter in trained.values()}
    for _ in range(2):
        policy.learn(make_rows(), probe_loss, checkpointing=checkpointing, sums=sums)
    assert all(parameter.grad is None for name, parameter in trained.items() if "up_proj" in name)
    actual = {name: (sums[p] + (0 if p.grad is None else p.grad)).cpu() for name, p in trained.items()}
    assert relative_error(actual, expected) < (1e-5 if dtype == torch.float32 else 0.02)


def test_a_finished_pass_keeps_no_copy_of_the_adapter(monkeypatch):
    """A step keeps the outputs of all its passes."""
    policy = Policy(with_adapter(make_model(dtype=torch.bfloat16).to(DEVICE)), DEVICE, PerformanceArguments())
    copies, forward = [], AdaptedProduct.forward
    monkeypatch.setattr(AdaptedProduct, "forward", lambda own, x: copies.append(weakref.ref(own.up)) or forward(own, x))
    output = policy.learn(make_rows(), lambda hidden, *_: LossOutput(hidden.sum(), hidden.detach(), None, {}))
    assert output.loss.isfinite() and copies and all(copy() is None for copy in copies)


def test_checkpointing_keeps_fewer_activations():
    policy = Policy(make_model().to(DEVICE), DEVICE, PerformanceArguments())
    kept = {}
    for checkpointing in (False, True):
        sizes = kept[checkpointing] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            policy.learn(make_rows(), probe_loss, checkpointing=checkpointing)
    assert sum(kept[True]) < sum(kept[False]) / 3


@pytest.fixture(scope="module")
def windowed_policy():
    return Policy(make_model("mistral").to(DEVICE), DEVICE, PerformanceArguments())


@given(
    st.lists(
        st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=3)), min_size=1, max_size=3
    )
)
def test_a_rows_score_does_not_depend_on_its_neighbours(windowed_policy, shapes):
    rows = make_rows(shapes)
    expected = plain_logprobs(windowed_policy.model, rows)
    torch.testing.assert_close(windowed_policy.score(rows, TEMPERATURE)[0], expected, atol=1e-4, rtol=0)


def test_the_start_up_check_catches_a_wrong_fast_path(monkeypatch):
    monkeypatch.setitem(known_families(), "lfm2", known_families()["phi"])
    policy = Policy(make_model("lfm2", initializer_range=0.3).to(DEVICE), DEVICE, PerformanceArguments())
    assert not policy.packed
    assert_matches_plain(policy, 1e-4)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_start_up_check_allows_for_a_model_that_magnifies_its_roundings(monkeypatch, family):
    monkeypatch.setitem(known_families(), "lfm2", known_families()["phi"])  # which is wrong for it
    model = make_model(family, torch.bfloat16, initializer_range=1.0).to(DEVICE)
    model.set_attn_implementation("eager")  # which rounds otherwise than the packed path
    model.get_decoder().get_submodule("norm" if family == "llama" else "embedding_norm").weight.data *= 4
    policy = Policy(model, DEVICE, PerformanceArguments())
    assert policy.packed == (family == "llama")
    assert not policy.packed or policy._gap_to_stock_forward() > 0.25


def test_the_model_is_stock_after_a_failed_pass():
    model = make_model().to(DEVICE)
    policy, rows = Policy(model, DEVICE, PerformanceArguments()), make_rows()
    before = plain_logprobs(model, rows)
    with pytest.raises(ZeroDivisionError):
        policy.learn(rows, lambda *_: 1 / 0, checkpointing=True)
    assert torch.equal(plain_logprobs(model, rows), before)


def test_a_loaded_model_keeps_its_attention_soft_cap(tmp_path):
    model = load_model(ModelArguments(model=save_model(tmp_path, "gemma2")), DEVICE)
    eager = make_model("gemma2").to(DEVICE)
    eager.set_attn_implementation("eager")
    scores = Policy(model, DEVICE, PerformanceArguments()).score(make_rows(), TEMPERATURE)[0]
    torch.testing.assert_close(scores, plain_logprobs(eager, make_rows()), atol=1e-4, rtol=0)


def test_experts_that_peft_cannot_find_are_refused_with_the_models_own_layers():
    with pytest.raises(UserError, match=r"no up_proj. Its linear layers: k_proj, lm_head, o_proj, q_proj, v_proj\.$"):
        make_trainable(make_model("gpt_oss"), TunerArguments(target_modules=("q_proj", "up_proj")), seed=0)


@pytest.mark.parametrize(("target", "message"), [("lm_head", "plain linear"), ("q_porj", "no q_porj.*q_proj")])
def test_impossible_lora_targets_are_named(target, message):
    with pytest.raises(UserError, match=message):
        model = make_trainable(make_model().to(DEVICE), TunerArguments(target_modules=("v_proj", target)), seed=0)
        Policy(model, DEVICE, PerformanceArguments())

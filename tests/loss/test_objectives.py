"""Every objective and the terms around it, against float64, and the invariances that users rely on."""

import re
from dataclasses import fields, replace
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.parsing import parse
from rlft.errors import UserError
from rlft.loss import Head, high_entropy_mask, policy_loss, register_objective, row_weights
from rlft.loss.head import TorchSoftmax
from rlft.objectives import OBJECTIVES
from tests.loss.reference import assert_gradients_match, assert_matches_reference, make_case, reference

BUILT_IN = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
every_objective = pytest.mark.parametrize("loss_type", BUILT_IN)
row_lengths = st.lists(st.integers(0, 8), min_size=2, max_size=5).filter(sum)
option_grid = st.fixed_dictionaries(
    {
        "importance_sampling_level": st.sampled_from(["token", "sequence", "sequence_token"]),
        "on_policy": st.booleans(),
        "frozen": st.booleans(),
        "seed": st.integers(0, 99),
    },
    optional={
        "epsilon": st.just(0.05),
        "epsilon_high": st.sampled_from([0.1, 1.2]),
        "delta": st.sampled_from([1.1, 1.4]),
        "tau_neg": st.just(3.0),
        "vespo_k_neg": st.just(1.0),
        "beta": st.sampled_from([0.0, 0.5]),
        "use_bias_correction_kl": st.just(True),
        "kl_in_reward": st.just(True),
        "rollout_importance_sampling_mode": st.sampled_from([*MODES, "none"]),
        "vllm_importance_sampling_mode": st.sampled_from(MODES),
        "rollout_importance_sampling_threshold": st.just(1.2),
        "vllm_importance_sampling_clip_min": st.just(0.7),
        "off_policy_sequence_mask_delta": st.just(0.05),
        "top_entropy_quantile": st.just(0.5),
        "entropy_coef": st.just(0.3),
    },
)


@every_objective
@settings(max_examples=60)
@given(lengths=row_lengths, options=option_grid, chunk=st.integers(3, 20))
def test_the_option_grid_matches_float64(loss_type, lengths, options, chunk):
    case = make_case(lengths, loss_type=loss_type, dtype=torch.float64, **options)
    with patch.object(TorchSoftmax, "chunk_tokens", chunk):
        assert_matches_reference(case, tolerance=1e-8, score_tolerance=1e-10)


@settings(max_examples=200 if torch.cuda.is_available() else 20)
@given(loss_type=st.sampled_from(BUILT_IN), lengths=row_lengths, options=option_grid)
def test_the_option_grid_matches_float64_through_the_kernels(loss_type, lengths, options):
    dtype, tolerance = (torch.bfloat16, 1e-2) if torch.cuda.is_available() else (torch.float32, 2e-4)
    case = make_case(lengths, loss_type=loss_type, backend="triton", dtype=dtype, **options)
    assert_matches_reference(case, tolerance)


@pytest.mark.parametrize("loss_type", [name for name in BUILT_IN if name != "vespo"])
@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_ratio_scales_the_policy_gradient_and_not_the_kl(loss_type, mode):
    case = make_case(loss_type=loss_type, beta=0.3, rollout_importance_sampling_mode=mode, dtype=torch.float64)
    case = case.with_inputs(old_logprobs=case.inputs.old_logprobs.double(), rollout_logprobs=None)
    whole, kl = case.run()[1], case.with_inputs(advantages=0 * case.inputs.advantages).run()[1]
    hundred = torch.tensor(100, dtype=torch.float64)
    scaled = case.with_inputs(rollout_logprobs=case.inputs.old_logprobs + hundred.log()).run()[1]
    assert_gradients_match(scaled, [0.01 * (a - b) + b for a, b in zip(whole, kl, strict=True)], 1e-12)


@every_objective
@given(lengths=row_lengths, options=option_grid, data=st.data())
def test_no_split_changes_the_gradient_or_the_metrics(loss_type, lengths, options, data):
    case = make_case(lengths, loss_type=loss_type, dtype=torch.float64, **options)
    passes = data.draw(st.lists(st.integers(0, 2), min_size=len(lengths), max_size=len(lengths)))
    starts, outputs = list(accumulate(lengths, initial=0)), []
    for number in range(3):
        rows = [row for row in reversed(range(len(lengths))) if passes[row] == number]
        tokens = [token for row in rows for token in range(starts[row], starts[row + 1])]
        picked = {
            name: value[rows if name in ("advantages", "row_weights") else tokens]
            for name, value in vars(case.inputs).items()
            if torch.is_tensor(value)
        }
        inputs = replace(case.inputs, lengths=[lengths[row] for row in rows], **picked)
        outputs.append(policy_loss(case.hidden[tokens], case.head, inputs, case.options, case.temperature))
    whole, expected = case.run()
    assert_gradients_match(torch.autograd.grad(sum(output.loss for output in outputs), case.leaves()), expected, 1e-10)
    torch.testing.assert_close({name: sum(o.metrics[name] for o in outputs) for name in whole.metrics}, whole.metrics)


@pytest.mark.parametrize(
    ("loss_types", "divisors"),
    [
        (["grpo", "sapo"], [8, 1, 12, 20]),
        (["bnpo"], [4, 4, 16, 16]),
        (["dr_grpo"], [64] * 4),
        (["dapo", "cispo", "vespo"], [10] * 4),
        (["luspo"], [4] * 4),
    ],
)
def test_normalisers(loss_types, divisors):
    for loss_type in loss_types:
        options = ObjectiveArguments(loss_type=loss_type)
        assert row_weights(options, [2, 0, 3, 5], 2, 16) == [1 / divisor for divisor in divisors]
        assert max(row_weights(options, [0, 0], 2, 16)) <= 1


@every_objective
@pytest.mark.parametrize("gap", [100, -100])
@pytest.mark.parametrize("name", ["old_logprobs", "ref_logprobs", "rollout_logprobs"])
def test_a_gap_of_100_stays_finite(loss_type, gap, name):
    case = make_case(loss_type=loss_type, use_bias_correction_kl=True)
    output, gradients = case.with_inputs(**{name: getattr(case.inputs, name) + gap}).run()
    assert all(value.isfinite().all() for value in (output.loss, *gradients, *output.metrics.values()))


def test_a_token_that_the_sampler_did_not_score_is_not_corrected():
    case = make_case(on_policy=True, rollout_importance_sampling_mode="sequence_mask", off_policy_sequence_mask_delta=0)
    unscored = case.with_inputs(rollout_logprobs=case.inputs.rollout_logprobs * torch.nan)
    assert_gradients_match(unscored.run()[1], reference(case.with_inputs(rollout_logprobs=None))[3], 5e-5)


def test_metrics_are_sums_over_tokens():
    case = make_case((20, 20), delta=1.3)
    inputs = case.with_inputs(advantages=case.inputs.advantages.new_tensor([1.0, -1.0])).inputs
    _, logprobs, entropy, _ = reference(case)
    ratio, gap = (logprobs - inputs.old_logprobs).exp(), inputs.ref_logprobs - logprobs
    high, low, rollout = ratio[:20] > 1.2, ratio[20:] < 0.8, (inputs.old_logprobs - inputs.rollout_logprobs).exp()
    expected = {
        "clip_ratio/low_mean": low.sum(),
        "clip_ratio/high_mean": high.sum(),
        "clip_ratio/region_mean": low.sum() + high.sum(),
        "kl": (gap.exp() - gap - 1).sum(),
        "entropy/mean": entropy.sum(),
        "rollout_correction/is_weight_mean": rollout.clamp(max=2).sum(),
        "rollout_correction/clipped_frac": (rollout > 2).sum(),
    }
    assert all(expected.values())
    metrics = replace(case, inputs=inputs).run()[0].metrics
    torch.testing.assert_close(metrics, {name: value.float() for name, value in expected.items()}, atol=1e-3, rtol=0)


@every_objective
def test_a_row_without_advantage_has_no_gradient_exactly_when_we_say_so(loss_type):
    for options in {"beta": 0.0}, {"kl_in_reward": True}, {}, {"beta": 0.0, "entropy_coef": 0.1}:
        case = make_case(loss_type=loss_type, **options)
        gradients = case.with_inputs(advantages=0 * case.inputs.advantages).run()[1]
        assert case.options.needs_advantage == (not gradients[0].any())


@given(count=st.integers(1, 41), quantile=st.sampled_from([0.1, 0.2, 0.25, 0.5, 0.99, 1.0]))
def test_the_entropy_mask_is_the_interpolated_quantile(count, quantile):
    entropy = torch.rand(count, generator=torch.Generator().manual_seed(count), dtype=torch.float64).round(decimals=1)
    assert torch.equal(high_entropy_mask(entropy, quantile), entropy >= entropy.quantile(1 - quantile) - 1e-12)


@pytest.fixture
def registry():
    with patch.dict(OBJECTIVES):
        yield


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_plugin_in_the_docs_runs_fused(registry, backend):
    page = (Path(__file__).parents[2] / "docs/objectives.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "plugin"})
    case = make_case(loss_type="gmpo", beta=0.0, backend=backend).with_inputs(rollout_logprobs=None)
    inputs = case.inputs
    logits = case.hidden @ case.head.weight.T / case.temperature
    gaps = logits.log_softmax(1).gather(1, inputs.targets[:, None])[:, 0] - inputs.old_logprobs
    rows = [(gap, advantage) for gap, advantage in zip(gaps.split(inputs.lengths), inputs.advantages, strict=True)]
    loss = sum(-a * (gap.clamp(max=0.2) if a > 0 else gap.clamp(min=-0.2)).mean().exp() for gap, a in rows if len(gap))
    assert_gradients_match(case.run()[1], torch.autograd.grad(loss / len(rows), case.leaves()), 5e-5)
    assert not case.options.needs_advantage
    notices = []
    parse(ObjectiveArguments, {"loss_type": "gmpo", "epsilon": 0.4}, notify=notices.append)
    assert not notices


def test_mistakes_in_a_plugin_are_named(registry):
    with pytest.raises(UserError, match="built in"):
        register_objective("dapo")(lambda tokens, options: -tokens.logprobs)
    with pytest.raises(UserError, match="normalizer 'mean'"):
        register_objective("mine", normalizer="mean")
    register_objective("summed")(lambda tokens, options: -tokens.logprobs.sum())
    with pytest.raises(UserError, match="one loss per token"):
        make_case(loss_type="summed").run()


def test_mismatched_operands_are_refused():
    case = make_case()
    with pytest.raises(UserError, match=r"weight \[70, 8\]"):
        replace(case, head=Head(case.head.weight[:, :8])).run()


def test_the_docs_cover_every_objective_and_option():
    page = (Path(__file__).parents[2] / "docs/objectives.md").read_text()
    rows = {line.split("`")[1]: line for line in page.splitlines() if line.startswith("| `")}
    built_in = {name: entry for name, entry in OBJECTIVES.items() if entry.term.__module__ == "rlft.objectives"}
    assert sorted(built_in) == sorted(BUILT_IN)
    for name, entry in built_in.items():
        assert f"`{entry.normalizer}`" in rows[name] and entry.normalizer in rows
        assert set(re.findall(r"`--(\w+)`", rows[name])) == set(entry.options) - {"importance_sampling_level"}
    assert [field.name for field in fields(ObjectiveArguments) if f"--{field.name}" not in page] == []

"""Both back ends of the head against float64. Without a GPU, Triton's interpreter runs the kernels."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlft.loss import policy_loss, score_tokens, triton_softmax
from rlft.loss.head import TorchSoftmax
from rlft.loss.triton_softmax import TritonSoftmax
from tests.loss.reference import (
    DEVICE,
    assert_gradients_match,
    assert_matches_reference,
    make_case,
    reference,
    relative_error,
)

# The interpreter runs on numpy, which has no bf16, and warns of the overflow that the retry mends.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BACKENDS = {"torch": TorchSoftmax, "triton": TritonSoftmax}
backends = pytest.mark.parametrize("backend", BACKENDS)
formats = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("torch", torch.float32),
        ("torch", torch.bfloat16),
        ("triton", torch.float32),
        ("triton", torch.float16),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)


def chunks_of(tokens, backend):
    return patch.object(BACKENDS[backend], "chunk_tokens", tokens)


@formats
@pytest.mark.parametrize("entropy_coef", [0.0, 0.5])
@pytest.mark.parametrize("head", [{}, {"bias": True, "scale": 0.7, "softcap": 3.0}], ids=["plain", "capped"])
def test_heads_match_float64(backend, dtype, head, entropy_coef):
    case = make_case((12, 9), width=72, vocab=301, dtype=dtype, backend=backend, entropy_coef=entropy_coef, **head)
    assert_matches_reference(case)


@backends
@given(
    lengths=st.lists(st.integers(0, 7), min_size=1, max_size=4).filter(sum),
    width=st.sampled_from([5, 40]),
    vocab=st.sampled_from([3, 65, 131]),
    chunk=st.integers(4, 12),
    frozen=st.booleans(),
    bias=st.booleans(),
    level=st.sampled_from(["token", "sequence"]),
)
def test_any_shape_in_any_chunks(backend, lengths, width, vocab, chunk, frozen, bias, level):
    shape = {"width": width, "vocab": vocab, "frozen": frozen, "bias": bias, "importance_sampling_level": level}
    with chunks_of(chunk, backend):
        assert_matches_reference(make_case(lengths, backend=backend, **shape))


@pytest.mark.parametrize("tiling", ["HOPPER", "PORTABLE"])
def test_every_tiling_over_several_tiles(tiling):
    if tiling == "HOPPER" and DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU, or the interpreter")
    with patch.object(triton_softmax, "choose_tiling", return_value=getattr(triton_softmax, tiling)):
        assert_matches_reference(make_case((100, 35), width=72, vocab=301, dtype=torch.float16, backend="triton"))


def test_a_hidden_gradient_summed_in_quarters():
    case = make_case((32,), width=1024, vocab=77, backend="triton")
    with patch.object(triton_softmax, "processors", return_value=1), patch("torch.bmm", wraps=torch.bmm) as bmm:
        assert_matches_reference(case)
    assert bmm.called


@formats
@pytest.mark.parametrize("entropy_coef", [0.0, 0.5])
def test_extreme_logits_at_a_low_temperature(backend, dtype, entropy_coef):
    case = make_case(dtype=dtype, backend=backend, spread=10, temperature=0.05, entropy_coef=entropy_coef)
    assert reference(case)[1].min() < -500
    assert_matches_reference(case, tolerance=8e-3 if dtype == torch.bfloat16 else 2e-3, score_tolerance=1e-3)


@backends
def test_a_nearly_certain_token_keeps_its_gradient(backend):
    case = make_case((1,), backend=backend, on_policy=True, beta=0.0).with_inputs(rollout_logprobs=None)
    with torch.no_grad():
        case.head.weight[case.inputs.targets] = 24 * case.hidden / case.hidden.square().sum()
    _, logprobs, _, expected = reference(case)
    output, gradients = case.run()
    assert -1e-7 < logprobs < 0
    assert relative_error(output.logprobs, logprobs) < 1e-3
    assert_gradients_match(gradients, expected, 1e-3)


@backends
def test_a_bias_of_minus_infinity_rules_tokens_out(backend):
    case = make_case(backend=backend, bias=True, entropy_coef=0.1, on_policy=True, beta=0.0)
    with torch.no_grad():
        case.head.bias[torch.bincount(case.inputs.targets, minlength=70) == 0] = -torch.inf
    assert_matches_reference(case)


@backends
def test_tied_weights_get_both_gradients(backend):
    case = make_case(backend=backend)
    weight, ids = case.head.weight, case.inputs.targets.roll(1)
    tied = replace(case, hidden=weight[ids] * 2)
    policy_loss(tied.hidden, tied.head, tied.inputs, tied.options, tied.temperature).loss.backward()
    hidden_grad, weight_grad = reference(tied)[3]
    assert relative_error(weight.grad, weight_grad.index_add(0, ids, 2 * hidden_grad)) < 5e-5


@backends
def test_upstream_gradient_and_a_second_backward_pass(backend):
    case = make_case(backend=backend, bias=True)
    loss = policy_loss(case.hidden, case.head, case.inputs, case.options, case.temperature).loss
    for upstream in (-3.0, 0.5):
        gradients = torch.autograd.grad(loss * upstream, case.leaves(), retain_graph=True)
        assert_gradients_match(gradients, [upstream * gradient for gradient in reference(case)[3]], 5e-5)


@backends
def test_fp16_loss_scaling_keeps_small_gradients(backend):
    case = make_case(dtype=torch.float16, backend=backend)
    case = case.with_inputs(row_weights=case.inputs.row_weights * 2**-24)
    assert_gradients_match(case.run(2.0**24)[1], [2**24 * gradient for gradient in reference(case)[3]], 2e-3)


@formats
def test_scoring_and_no_grad_equal_training_bit_for_bit(backend, dtype):
    case = make_case(dtype=dtype, backend=backend)
    trained, _ = case.run()
    scores = score_tokens(case.hidden, case.head, case.inputs.targets, case.temperature)
    with torch.no_grad():
        evaluated = policy_loss(case.hidden, case.head, case.inputs, case.options, case.temperature)
    assert torch.equal(scores.logprobs, trained.logprobs) and torch.equal(scores.entropy, trained.entropy)
    assert not evaluated.loss.requires_grad and not scores.logprobs.requires_grad
    torch.testing.assert_close(evaluated, trained, atol=0, rtol=0)


@backends
@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_no_tokens_give_zero_gradients_and_the_usual_metrics(backend, lengths):
    output, gradients = make_case(lengths, backend=backend, bias=True, importance_sampling_level="sequence").run()
    assert output.loss == 0 and not any(gradient.any() for gradient in gradients)
    assert output.metrics.keys() == make_case().run()[0].metrics.keys()


@backends
def test_autocast_and_strided_operands(backend):
    case = make_case(backend=backend)
    case.hidden = case.hidden.detach().half().float().T.contiguous().T.requires_grad_()
    case.head = replace(case.head, weight=case.head.weight.detach().half().float().requires_grad_())
    case = case.with_inputs(targets=case.inputs.targets.repeat_interleave(2)[::2])
    with torch.autocast(DEVICE, torch.float16):
        assert_matches_reference(case, tolerance=2e-3)


@pytest.mark.parametrize(
    ("case", "recomputed"),
    [
        ({"lengths": (30, 2)}, 0),
        ({"importance_sampling_level": "sequence"}, 0),
        ({"importance_sampling_level": "sequence", "lengths": (30, 2), "frozen": True}, 0),
        ({"importance_sampling_level": "sequence", "lengths": (4, 25, 0, 2)}, 25),
        ({"entropy_coef": 0.1}, 15),
    ],
)
def test_logits_come_one_chunk_at_a_time_and_are_recomputed_only_if_they_must(case, recomputed):
    case = make_case(backend="torch", **case)
    with chunks_of(10, "torch"), patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
        assert_matches_reference(case)
    sizes = [len(call.args[0]) for call in linear.call_args_list]
    assert max(sizes) <= 10 and sum(sizes) == len(case.hidden) + recomputed


def test_the_kernels_never_read_outside_the_weight():
    case = make_case((3,), backend="triton")
    scores = score_tokens(case.hidden, case.head, torch.tensor([-100, 70, 1], device=DEVICE), 1.0)
    assert scores.logprobs.isnan().tolist() == [True, True, False]

"""`FusedGRPOLoss`, called as another trainer would call it, beside Liger's module."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from torch.nn.utils.rnn import pad_sequence

from rlft.errors import UserError
from rlft.loss import FusedGRPOLoss
from tests.loss.reference import DEVICE, assert_gradients_match, make_case, reference


def padded_call(case):
    """Positional arguments with a hole in the mask, as tool output leaves."""
    inputs = case.inputs

    def padded(values):
        values = pad_sequence(list(values.split(inputs.lengths)), batch_first=True)
        return torch.cat([values[:, :2], torch.zeros_like(values[:, :1]), values[:, 2:]], 1)

    mask, logprobs = padded(torch.ones_like(inputs.targets)), (padded(inputs.ref_logprobs), padded(inputs.old_logprobs))
    return (
        padded(case.hidden),
        case.head.weight,
        padded(inputs.targets),
        mask,
        inputs.advantages,
        case.head.bias,
        *logprobs,
    )


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo"])
@pytest.mark.parametrize(("ratio_shape", "items"), [((4, 10), None), ((4, 1), 40), ((4,), torch.tensor(40))])
def test_it_takes_what_liger_takes(loss_type, ratio_shape, items):
    case = make_case(bias=True)
    settings = {"loss_type": loss_type, "temperature": 0.9, "epsilon_high": 1.1, "max_completion_length": 16}
    ratio = 0.5 + torch.rand(ratio_shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    if ratio_shape == (4, 10):
        ratio = ratio.masked_fill(padded_call(case)[3] == 0, 1.0)  # Liger's vespo also counts masked positions
    ours, theirs = (
        module(*padded_call(case), vllm_is_ratio=ratio, num_items_in_batch=items)[0]
        for module in (FusedGRPOLoss(**settings), LigerFusedLinearGRPOLoss(compiled=False, **settings))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert_gradients_match(torch.autograd.grad(ours, case.leaves()), torch.autograd.grad(theirs, case.leaves()), 5e-5)


def test_padded_and_packed_input_match_float64():
    options = {"importance_sampling_level": "sequence", "top_entropy_quantile": 0.47, "entropy_coef": 0.2}
    case = make_case(softcap=4.0, scale=1.5, **options).with_inputs(rollout_logprobs=None, entropy_weight=0.2 / 7)
    module, inputs = FusedGRPOLoss(temperature=0.9, softcap=4.0, logit_scale=1.5, **options), case.inputs
    hidden, weight, targets, mask, advantages, bias, ref, old = padded_call(case)
    _, logprobs, entropy, expected = reference(case)
    flat = (
        hidden.flatten(0, 1),
        weight,
        targets.flatten(),
        mask.flatten(),
        advantages,
        bias,
        ref.flatten(),
        old.flatten(),
    )
    packed = (case.hidden, weight, inputs.targets, None, advantages, bias, inputs.ref_logprobs, inputs.old_logprobs)
    for output in (
        module(hidden, weight, targets.masked_fill(mask == 0, -100), mask, advantages, bias, ref, old),
        module(*flat, lengths=[10] * 4),
        module(*packed, lengths=inputs.lengths),
    ):
        assert_gradients_match(torch.autograd.grad(output.loss, case.leaves(), retain_graph=True), expected, 5e-5)
        torch.testing.assert_close(output.logprobs[output.logprobs != 0], logprobs.float())
        torch.testing.assert_close(output.metrics["entropy/mean"], entropy.mean().float())


def test_the_samplers_logprobs_give_the_rollout_ratio():
    case = make_case(beta=0.0, on_policy=True)
    inputs, module = case.inputs, FusedGRPOLoss(temperature=0.9, beta=0)
    arguments = (case.hidden, case.head.weight, inputs.targets, None, inputs.advantages)
    loss = module(*arguments, lengths=inputs.lengths, sampling_per_token_logps=inputs.rollout_logprobs).loss
    assert_gradients_match(torch.autograd.grad(loss, case.leaves()), reference(case)[3], 5e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "dappo"}, "one of .*dapo"),
        ({"epsilom": 0.1}, "Did you mean --epsilon"),
        ({"loss_type": "dr_grpo"}, "max_completion_length"),
        ({"scale_rewards": "none"}, "scale_rewards"),
        ({"temperature": 0}, "above 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        FusedGRPOLoss(**options)


@pytest.mark.parametrize(("position", "message"), [(0, "hidden"), (3, "mask"), (4, "advantages"), (7, "old_per")])
def test_bad_shapes_are_named(position, message):
    arguments = list(padded_call(make_case()))
    with pytest.raises(UserError, match="ref_per_token_logps"):
        FusedGRPOLoss()(*arguments[:5])
    arguments[position] = arguments[position][1:]
    with pytest.raises(UserError, match=message):
        FusedGRPOLoss()(*arguments)


def test_the_example_in_the_docs_runs_without_transformers():
    page = (Path(__file__).parents[2] / "docs/fused-loss.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    check = "import sys; assert weight.grad.any() and not {'transformers', 'liger_kernel'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", example + check], check=True)

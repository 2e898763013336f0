"""What only a GPU can show: real sizes, memory, and that the host never waits."""

from dataclasses import replace

import pytest
import torch

from rlft.loss import Head, LossInputs, policy_loss
from tests.loss.reference import assert_gradients_match, assert_matches_reference, make_case, reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("head", [{"vocab": 151_936}, {"vocab": 50_257, "bias": True, "softcap": 30.0}], ids=str)
def test_real_vocabularies(dtype, head):
    case = make_case((700, 1, 300), width=896, dtype=dtype, spread=3, **head)
    case = case.with_inputs(row_weights=case.inputs.row_weights * 1024)  # as a loss scale would, for fp16
    assert_matches_reference(case, score_tolerance=2e-4)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_long_rows_with_more_than_2_to_the_31_logits(level, frozen):
    """Copies of a short row have its gradient between them, which float64 can afford."""
    options = {"importance_sampling_level": level, "frozen": frozen, "dtype": torch.bfloat16}
    short = make_case((512,), width=256, vocab=151_936, loss_type="sapo", **options)
    copies, inputs = 64, short.inputs
    tokens = {
        name: getattr(inputs, name).repeat(copies)
        for name in ("targets", "old_logprobs", "ref_logprobs", "rollout_logprobs")
    }
    long = replace(short, hidden=short.hidden.detach().repeat(copies, 1).requires_grad_())
    long = long.with_inputs(lengths=[512 * copies], row_weights=inputs.row_weights / copies, **tokens)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, (hidden, *weight) = long.run()
    assert torch.cuda.max_memory_allocated() - before - sum(leaf.nbytes for leaf in long.leaves()) < 1.5 * 2**30
    assert_gradients_match([hidden[-512:] * copies, *weight], reference(short)[3], 1e-2)


def test_a_weight_with_more_than_2_to_the_31_entries():
    case = make_case((40,), width=8200, vocab=128, dtype=torch.bfloat16)
    padding = 262_144 - 128  # tokens that are ruled out, so that the small head stays the reference
    weight = torch.nn.functional.pad(case.head.weight, (0, 0, padding, 0))
    bias = torch.nn.functional.pad(weight.new_zeros(128), (padding, 0), value=-torch.inf)
    inputs = LossInputs(**{**vars(case.inputs), "targets": case.inputs.targets + padding})
    loss = policy_loss(case.hidden, Head(weight, bias), inputs, case.options, case.temperature).loss
    gradients = torch.autograd.grad(2 * loss, case.leaves())
    assert_gradients_match(gradients, [2 * gradient for gradient in reference(case)[3]], 8e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "vespo", "frozen": True},
        {"loss_type": "sapo", "importance_sampling_level": "sequence", "off_policy_sequence_mask_delta": 0.1},
        {"entropy_coef": 0.1, "top_entropy_quantile": 0.5, "bias": True},
    ],
)
def test_the_host_never_waits_for_the_device(options):
    case = make_case(dtype=torch.bfloat16, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, gradients = case.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_gradients_match(gradients, reference(case)[3], 8e-3)

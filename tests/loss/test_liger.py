"""Liger as a second back end has our gradient, and what it cannot compute is refused."""

from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rlft.arguments.objective import LIGER_OBJECTIVES, ObjectiveArguments
from rlft.arguments.parsing import parse
from rlft.errors import UserError
from tests.loss.reference import assert_matches_reference, make_case

options = st.fixed_dictionaries(
    {"on_policy": st.booleans(), "frozen": st.booleans(), "bias": st.booleans(), "seed": st.integers(0, 99)},
    optional={
        "importance_sampling_level": st.just("sequence"),
        "scale": st.just(0.5),
        "epsilon": st.just(0.05),
        "epsilon_high": st.just(1.1),
        "delta": st.just(1.3),
        "tau_pos": st.just(2.0),
        "vespo_lambda_neg": st.just(1.0),
        "beta": st.sampled_from([0.0, 0.5]),
        "use_bias_correction_kl": st.just(True),
        "rollout_importance_sampling_mode": st.sampled_from(["none", "token_mask", "sequence_truncate"]),
    },
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("loss_type", LIGER_OBJECTIVES)
@given(lengths=st.lists(st.integers(0, 8), max_size=5), options=options)
def test_whatever_is_accepted_matches_float64(loss_type, lengths, options):
    case = make_case(lengths, loss_type=loss_type, use_liger_loss=True, **options)
    assume(not list(case.options.problems()))
    assert_matches_reference(case.with_inputs(row_weights=case.inputs.row_weights / 3))  # one pass of several


def test_it_is_liger_that_gives_the_gradient():
    case = make_case(use_liger_loss=True)
    assert "Liger" in type(case.run()[0].loss.grad_fn.next_functions[0][0]).__name__
    with pytest.raises(UserError, match="soft-capped"):
        replace(case, head=replace(case.head, softcap=30.0)).run()


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "mine"},
        {"importance_sampling_level": "sequence_token"},
        {"importance_sampling_level": "sequence", "loss_type": "cispo"},
        {"importance_sampling_level": "sequence", "use_bias_correction_kl": True},
        {"loss_type": "vespo", "rollout_importance_sampling_mode": "token_mask"},
        {"off_policy_sequence_mask_delta": 0.5},
        {"top_entropy_quantile": 0.2},
        {"entropy_coef": 0.01},
    ],
    ids=str,
)
def test_what_it_cannot_compute_is_refused_by_name(options):
    parse(ObjectiveArguments, options)
    with pytest.raises(UserError, match=f"--use_liger_loss cannot compute .*--{next(iter(options))}"):
        parse(ObjectiveArguments, {**options, "use_liger_loss": True})

"""With LongRoPE, the trainer scores each token with the factors that it was sampled with."""

from contextlib import closing

import pytest
import torch

import rlft
from rlft.arguments.optimization import PerformanceArguments
from rlft.errors import UserError
from rlft.model.layers import rope_switch
from rlft.model.policy import Policy
from tests.model.test_policy import DEVICE, TEMPERATURE, make_rows, probe, probe_loss
from tests.servers.helpers import DTYPE, ROUNDING, save_wide_model
from tests.tiny import make_model, save_model
from tests.trainer.runs import options, read_log, relative_error


def longrope(switch, head_dim=16, long=4.0):
    factors = dict(short_factor=[1.0] * (head_dim // 2), long_factor=[long] * (head_dim // 2))
    rope = dict(rope_type="longrope", rope_theta=100.0, **factors)
    return dict(rope_parameters=rope, original_max_position_embeddings=switch)


def token_by_token(model, rows):
    """Each scored token's log-prob from the model's own forward on exactly its context."""
    scores = []
    for row in rows:
        for place in row.loss_mask.nonzero()[0]:
            ids = torch.tensor([[*row.prefix.token_ids, *row.token_ids[:place].tolist()]], device=DEVICE)
            scores.append((model(ids).logits[0, -1] / TEMPERATURE).log_softmax(-1)[row.token_ids[place]])
    return torch.stack(scores)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "shapes",
    [
        ((30, (3, 4, 9, 2)), (33, (2,)), (1, (35, 4)), (32, (1, 3)), (40, (5,))),
        ((40, (3,)), (5, (3,))),
        ((1, (40,)),),
        ((33, (4, 1)),),
    ],
)
def test_scores_and_gradients_are_those_of_each_tokens_own_context(shapes, packed):
    model, rows = make_model("phi3", **longrope(32)).to(DEVICE), make_rows(shapes)
    probe(expected := token_by_token(model, rows)).backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    policy = Policy(model, DEVICE, PerformanceArguments(padding_free=packed))
    assert policy.packed == packed
    torch.testing.assert_close(policy.score(rows, TEMPERATURE)[0], expected, atol=1e-4, rtol=0)
    policy.learn(rows, probe_loss, checkpointing=True)
    assert relative_error({name: weight.grad for name, weight in model.named_parameters()}, wanted) < 1e-4


def test_the_embedded_engine_agrees_on_rows_that_cross_the_switch(tmp_path):
    job = options(save_model(tmp_path / "model", "phi3", **longrope(32)), tmp_path, stop_words=[], max_steps=2)
    assert max(line["rollout/logprob_gap"] for line in read_log(rlft.rlhf(**job).folder)) < 1e-4


def test_equal_factors_have_no_switch():
    assert rope_switch(make_model("phi3", **longrope(32, long=1.0)).config) is None


@pytest.mark.parametrize(
    "engine", [{"use_vllm": True}, {"use_vllm": True, "vllm_mode": "server"}, {"use_lmdeploy": True}]
)
def test_other_engines_are_refused_rows_that_may_cross(tmp_path, engine):
    job = options(save_model(tmp_path / "model", "phi3", **longrope(32)), tmp_path, **engine)
    with pytest.raises(UserError, match="changes its factors after 32 tokens"):
        rlft.rlhf(**job)
    assert not (tmp_path / "run").exists()


def test_a_vllm_server_with_a_context_past_the_switch_is_refused(tmp_path):
    from tests.servers.test_protocol import LocalServer

    model = save_model(tmp_path / "model", "phi3", **longrope(64))
    with closing(LocalServer(model, key=None)) as server, pytest.raises(UserError, match="--vllm_max_model_len 64"):
        rlft.rlhf(**options(model, tmp_path, use_vllm=True, vllm_server_port=[server.port]))


@pytest.mark.vllm
def test_colocated_vllm_keeps_to_the_short_factors(tmp_path):
    """The cheap bound on these prompts' length is past the switch, though the prompts are not."""
    model = save_wide_model(tmp_path / "model", "phi3", **longrope(48, head_dim=64))
    job = options(model, tmp_path, use_vllm=True, vllm_enforce_eager=True, torch_dtype=DTYPE)
    with pytest.raises(UserError, match="--vllm_max_model_len 48"):
        rlft.rlhf(**job, vllm_max_model_len=512)
    assert read_log(rlft.rlhf(**job).folder)[0]["rollout/logprob_gap"] < ROUNDING

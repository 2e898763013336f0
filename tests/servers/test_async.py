"""Colocated vLLM with two rollouts in flight."""

import time
from concurrent.futures import wait
from contextlib import closing
from copy import deepcopy
from itertools import chain, count, repeat
from threading import Event
from unittest.mock import DEFAULT, Mock

import pytest
import torch

import rlft
from rlft.engines.engine import Sampling
from rlft.engines.vllm.stepper import Stepper
from rlft.errors import RunError
from rlft.runtime.workers import in_background
from tests.engines import generate, sync
from tests.servers.helpers import ROUNDING, gap, policy_and_engine, requests, update
from tests.trainer.runs import checksum, options, read_log, trainer_for

pytestmark = pytest.mark.vllm
LONG = Sampling(max_tokens=64)


def stalled(engine, monkeypatch, steps):
    """Start a batch, and hold vLLM after that many steps until another thread has requests or weights for it."""
    stepper, held, counts = engine.stepper, Event(), count(1)

    def step():
        finished = Stepper._step(stepper)
        if next(counts) == steps:
            held.set()
            while not (stepper._next_in_line.locked() or len(engine._waiting) == len(requests())):
                time.sleep(0.001)
        return finished

    monkeypatch.setattr(stepper, "_step", step)
    running = in_background(generate, engine, requests(), LONG)
    assert held.wait(60)
    return running


@torch.no_grad()
def logprobs_across(old, new, request, completion, early):
    """The first `early` tokens by the old weights, and the rest by the new ones on the old ones' cache."""
    ids = torch.tensor([[*request.prefix.token_ids, *completion.token_ids[:-1]]], device=old.device)
    cut = len(request.prefix.token_ids) + early - 1
    first = old(ids[:, :cut], use_cache=True)
    rest = new(ids[:, cut:], past_key_values=first.past_key_values)
    logits = torch.cat([first.logits[0, -early:], rest.logits[0]]).float().cpu()
    return logits.log_softmax(-1)[range(len(logits)), completion.token_ids]


@pytest.mark.parametrize("tuner", [{}, {"tuner_type": "lora", "vllm_enable_lora": True}], ids=str)
def test_weights_change_under_running_requests(model_dir, tuner, monkeypatch):
    model, engine = policy_and_engine(model_dir, **tuner)
    with closing(engine):
        update(model)
        sync(engine)
        old, running = deepcopy(model), stalled(engine, monkeypatch, 5)
        update(model)
        sync(engine)
        assert gap(model, engine, Sampling(max_tokens=4)) < ROUNDING  # the same prompts, on none of the old cache
        for request, completion in zip(requests(), running.result(), strict=True):
            reported = torch.tensor(completion.logprobs)
            errors = [(logprobs_across(old, model, request, completion, n) - reported).abs() for n in (1, 5)]
            assert errors[1].mean() < ROUNDING < errors[0].max()


def test_two_batches_share_their_steps_and_a_failure(model_dir, monkeypatch):
    _, engine = policy_and_engine(model_dir)
    with closing(engine):
        sync(engine)
        alone, core = generate(engine, requests(), LONG), engine.llm.llm_engine.engine_core
        monkeypatch.setattr(core, "get_output", Mock(wraps=core.get_output))
        first = stalled(engine, monkeypatch, 3)
        for batch in (generate(engine, requests(), LONG), first.result()):
            assert [completion.token_ids[:4] for completion in batch] == [each.token_ids[:4] for each in alone]
        assert core.get_output.call_count < LONG.max_tokens + 8

        first = stalled(engine, monkeypatch, 1)
        core.get_output.side_effect = chain([torch.OutOfMemoryError], repeat(DEFAULT))
        for call in (lambda: generate(engine, requests(), LONG), first.result):
            with pytest.raises(RunError, match="OutOfMemoryError"):
                call()


def job(model_dir, folder, **overrides):
    settings = dict(use_vllm=True, vllm_enforce_eager=True, async_generate=True, learning_rate=0.03, max_steps=4)
    return options(model_dir, folder, **settings | overrides)


def steps_of(folder):
    return [line for line in read_log(folder) if "loss" in line]


def test_rollouts_are_one_step_stale_corrected_and_resumed(model_dir, tmp_path):
    """An evaluation after every step lets each rollout end on the weights that it started from."""
    settings = job(model_dir, tmp_path, split_dataset_ratio=0.1, eval_steps=1, save_steps=2)
    result = rlft.rlhf(**settings)
    first, *later = steps_of(result.folder)
    assert first["rollout/logprob_gap"] < 1e-4
    assert first["rollout_correction/is_weight_mean"] == pytest.approx(1, abs=1e-4)
    assert [line["rollout/staleness"] for line in (first, *later)] == [0, 1, 1, 1]
    for line in later:
        assert line["rollout/logprob_gap"] > 1e-3 and abs(line["rollout_correction/is_weight_mean"] - 1) > 1e-4
    assert [evaluation.step for evaluation in result.evaluations] == [0, 1, 2, 3, 4]
    prompts = [line["prompt"] for line in read_log(result.folder, "completions.jsonl")]
    assert len(set(prompts)) == 8

    rlft.rlhf(**settings | {"resume_from_checkpoint": str(result.folder / "checkpoint-2")})
    resumed = steps_of(result.folder)
    assert [line["rollout/staleness"] for line in resumed] == [0, 1, 0, 1] and resumed[2]["rollout/logprob_gap"] < 1e-4
    assert [line["prompt"] for line in read_log(result.folder, "completions.jsonl")] == prompts


@pytest.mark.parametrize("multi_step", [True, False])
def test_only_a_multi_step_engine_samples_during_the_update(model_dir, tmp_path, multi_step):
    with trainer_for(job(model_dir, tmp_path, vllm_engine_kwargs={"disable_log_stats": multi_step})) as trainer:
        sync(engine := trainer.source.collector.engine)
        with trainer.computing("update"):
            running = in_background(generate, engine, requests([5]), Sampling(max_tokens=2))
            wait([running], timeout=60 if multi_step else 0.5)
            assert running.done() == multi_step
        assert len(running.result(60)) == 2


def test_rewards_see_one_batch_at_a_time_and_in_order(model_dir, tmp_path):
    """Every other batch has no spread, so each batch that is trained on takes two rollouts."""
    calls = []

    def slow(completion_ids, messages, **_):
        calls.append(messages[0][0]["content"])
        time.sleep(0.2)
        calls.append("done")
        return checksum(completion_ids) if len(calls) % 4 == 0 else [0.0] * len(completion_ids)

    more = dict(reward_funcs=[slow], dataset_shuffle=False, dynamic_sample=True, num_iterations=2, max_steps=6)
    log = steps_of(rlft.rlhf(**job(model_dir, tmp_path, **more)).folder)
    assert calls == [call for i in range(0, 12, 2) for call in (f"say {'ab' * (i % 5)}{i}", "done")]
    assert [line.get("rollout/staleness") for line in log] == [0, None, 1, None, 1, None]  # means of 2 and 0

"""Multi-step scheduling samples what single steps do."""

from contextlib import closing
from unittest.mock import Mock

import pytest
import torch

from rlft.engines.engine import Sampling
from tests.engines import generate, sync
from tests.servers.helpers import MAX_LENGTH, ROUNDING, gap, policy_and_engine, requests, save_wide_model

pytestmark = pytest.mark.vllm
SLIDING = {"sliding_window": 40, "use_sliding_window": True, "max_window_layers": 0}


@pytest.mark.parametrize("family, config", [("qwen3_moe", {}), ("qwen2", SLIDING)], ids=["moe", "sliding"])
def test_multi_step_changes_no_sample(family, config, tmp_path, monkeypatch):
    """Samples cross cache blocks and end at odd times: by a stop token, by their limit, and at the context's end."""
    model, engine = policy_and_engine(save_wide_model(tmp_path, family, **config))
    batch, sampling = requests((300, 90, 5)), Sampling(max_tokens=MAX_LENGTH - 300, stop_token_ids=(7, 8))
    with closing(engine):
        sync(engine)
        core = engine.llm.llm_engine.engine_core
        monkeypatch.setattr(core, "get_output", Mock(wraps=core.get_output))
        multi = generate(engine, batch, sampling)
        assert core.get_output.call_count < sampling.max_tokens / 2
        assert {completion.finish_reason for completion in multi} == {"stop", "length"}
        assert gap(model, engine, sampling, batch) < ROUNDING

        engine.stepper.multi_step.longest = 1
        if not torch.cuda.is_available():  # half precision depends on the batch
            assert [each.token_ids for each in generate(engine, batch, sampling)] == [each.token_ids for each in multi]


def test_an_engine_that_keeps_statistics_takes_single_steps(model_dir):
    model, engine = policy_and_engine(model_dir, vllm_engine_kwargs={"disable_log_stats": False})
    with closing(engine):
        sync(engine)
        assert engine.stepper.multi_step is None and gap(model, engine, Sampling(max_tokens=24)) < ROUNDING


def test_multi_step_survives_a_cache_that_is_too_small(model_dir, monkeypatch):
    small = {"num_gpu_blocks_override": 16, "block_size": 32}
    model, engine = policy_and_engine(model_dir, vllm_engine_kwargs=small)
    with closing(engine):
        sync(engine)
        scheduler = engine.stepper.multi_step.scheduler
        monkeypatch.setattr(scheduler, "_preempt_request", Mock(wraps=scheduler._preempt_request))
        assert gap(model, engine, Sampling(max_tokens=150), requests((9, 20, 31))) < ROUNDING
        assert scheduler._preempt_request.called

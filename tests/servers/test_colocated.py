import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch

from rlft.errors import RunError
from rlft.model.weights import policy_weights
from tests.engines import generate, sync
from tests.servers.contract import Contract
from tests.servers.helpers import (
    ROUNDING,
    SAMPLING,
    assert_follows_updates,
    gap,
    policy_and_engine,
    save_wide_model,
    update,
)

pytestmark = pytest.mark.vllm


class TestContract(Contract):
    @pytest.fixture(scope="class")
    @staticmethod
    def pair(tmp_path_factory):
        """A model whose own generation config is nearly greedy."""
        folder = tmp_path_factory.mktemp("greedy")
        save_wide_model(folder, "qwen2")
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 2.0}')
        model, engine = policy_and_engine(str(folder))
        with closing(engine):
            yield model, engine

    @pytest.mark.parametrize("failing", ["_wake", "load"])
    def test_a_rank_that_fails_reads_on_for_the_others(self, pair, monkeypatch, failing):
        model, engine = pair
        tensors = policy_weights(model)
        monkeypatch.setattr(engine, "_weights", lambda: tensors)
        monkeypatch.setattr(engine, "_stale", True)
        owner, name = (engine, failing) if failing == "_wake" else (engine.llm, "collective_rpc")
        monkeypatch.setattr(owner, name, Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(RunError, match="OutOfMemoryError"):
            generate(engine, [], SAMPLING)
        assert next(tensors, None) is None


@pytest.mark.parametrize("as_adapter, quant_method", [(False, None), (True, None), (False, "bnb"), (True, "bnb")])
def test_lora_follows_updates_and_leaves_the_base_alone(model_dir, as_adapter, quant_method):
    lora = {"tuner_type": "lora", "use_rslora": True, "vllm_enable_lora": as_adapter, "quant_method": quant_method}
    model, engine = policy_and_engine(model_dir, **lora)
    base = [(parameter, parameter.clone()) for parameter in model.parameters() if not parameter.requires_grad]
    with closing(engine):
        assert_follows_updates(model, engine)
        assert not as_adapter or engine.llm.llm_engine.list_loras()
    assert all(torch.equal(now, before) for now, before in base)


@pytest.mark.parametrize("family", ["qwen3_moe", "granite"])
def test_fused_experts_and_scaled_logits(family, tmp_path):
    model, engine = policy_and_engine(save_wide_model(tmp_path, family))
    with closing(engine):
        assert_follows_updates(model, engine)


def sleep_and_wake(model_dir, level, lora):
    tuner = {"tuner_type": "lora", "vllm_enable_lora": True} if lora else {}
    model, engine = policy_and_engine(model_dir, sleep_level=level, offload_model=True, **tuner)
    with closing(engine):
        for _ in range(2):
            update(model)
            sync(engine)
            assert gap(model, engine) < ROUNDING and gap(model, engine) < ROUNDING  # one sync serves several rollouts
            assert engine.llm.llm_engine.is_sleeping()


@pytest.mark.gpu
@pytest.mark.parametrize("level, lora", [(1, False), (2, False), (2, True)])
def test_an_engine_sleeps_between_rollouts(model_dir, level, lora):
    """vLLM allows one sleeping engine per process."""
    code = f"from tests.servers.test_colocated import sleep_and_wake; sleep_and_wake({model_dir!r}, {level}, {lora})"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)

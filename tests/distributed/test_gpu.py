"""FSDP2 with offload on one GPU, in this process."""

import gc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rlft
from rlft.engines.embedded import forward
from rlft.model.sharding import local
from tests.checkpoints.comparing import assert_close_moments, second_step_in_two_layouts, tensors
from tests.tiny import save_model
from tests.trainer.runs import options, read_log, relative_error, trainer_for

pytestmark = pytest.mark.gpu
OFFLOAD = dict(deepspeed="zero3_offload")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("tuner", "tied"), [("full", False), ("full", True), ("lora", True)])
def test_offload_takes_the_step_of_a_plain_run_from_its_checkpoint(tmp_path, tuner, tied, dtype):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied, dtype=getattr(torch, dtype))
    job = options(model, tmp_path, tuner_type=tuner, torch_dtype=None, max_tokens_per_pass=64, sync_ref_model=True)
    first, second = second_step_in_two_layouts(job, *([OFFLOAD, {}] if tied else [{}, OFFLOAD]))
    logs = [read_log(rlft.rlhf(**each).folder) for each in (first, second)]
    if tuner == "full":
        assert {weight.dtype for weight in tensors(tmp_path / "run" / "last").values()} == {getattr(torch, dtype)}
    tolerance = 1e-5 if dtype == "float32" else 0.03
    assert_close_moments(first, second, tolerance)
    assert relative_error(*(tensors(Path(each["output_dir"], "last")) for each in (first, second))) < tolerance
    assert logs[0][-1]["grad_norm"] == pytest.approx(logs[1][-1]["grad_norm"], rel=10 * tolerance)
    assert not dist.is_initialized()


@pytest.mark.parametrize(("preset", "gathered_share"), [("zero3_offload", 0.0), ("zero2_offload", 0.5)])
def test_offload_follows_updates_and_resumes(model_dir, tmp_path, monkeypatch, preset, gathered_share):
    """With and without room for a whole copy to sample from."""
    monkeypatch.setitem(forward.GATHERED_SHARE, "cuda", gathered_share)
    job = options(model_dir, tmp_path, deepspeed=preset, max_steps=3, save_steps=1, gradient_checkpointing=True)
    with trainer_for(job) as trainer:
        trainer.train()
        assert trainer.source.collector.engine.decoder_name == ("fused" if gathered_share else "paged")
        assert all(local(weight).is_cpu for weight in trainer.backend.weights.module.parameters())
        assert all(values.is_cpu for *_, values in trainer.backend.optimizer.tensors())
    assert max(line["rollout/logprob_gap"] for line in read_log(job["output_dir"])) < 1e-3
    resumed = job | dict(output_dir=tmp_path / "again", resume_from_checkpoint=tmp_path / "run" / "checkpoint-1")
    rlft.rlhf(**resumed)
    assert_close_moments(resumed, job, 1e-5)


def test_offload_never_holds_the_model_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setitem(forward.GATHERED_SHARE, "cuda", 0.0)
    model = save_model(tmp_path / "model", num_hidden_layers=32, intermediate_size=8192)
    job = options(model, tmp_path, **OFFLOAD, max_completion_length=2, max_tokens_per_pass=40, beta=0)
    job |= dict(gradient_checkpointing=True, save_only_model=True)
    rlft.rlhf(**job | dict(model=save_model(tmp_path / "small"), output_dir=tmp_path / "warm"))  # cuBLAS's workspaces
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rlft.rlhf(**job)
    assert torch.cuda.max_memory_allocated() - before < 0.75 * Path(model, "model.safetensors").stat().st_size

"""One process, DDP and FSDP2 take the same steps, with real processes."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import rlft
from rlft.arguments.distributed import Layout
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers import backend
from rlft.checkpoints.jobs import parse_job
from rlft.engines.embedded import engine as embedded
from rlft.engines.embedded import forward
from rlft.errors import UserError
from rlft.model import sharding, tensor_files
from tests.checkpoints.comparing import assert_close_moments, assert_close_run, second_step_in_two_layouts, tensors
from tests.distributed.processes import run, train
from tests.tiny import save_model
from tests.trainer.runs import options, read_log, save_adapter, trainer_for

# Small micro-batches of uneven samples give the ranks unequal numbers of them.
STEPS = dict(max_steps=2, max_tokens_per_pass=48, per_device_train_batch_size=12, batch_devices=1)
DDP, FSDP = {}, dict(fsdp=True)


def assert_layouts_agree(model, folder, layouts, ranks=2, **settings):
    jobs = [options(model, folder / str(n), **STEPS | settings | layout) for n, layout in enumerate([{}, *layouts])]
    run(1, folder, train, jobs[0])
    output = run(ranks, folder, train, *jobs[1:])
    for job in jobs[1:]:
        assert_close_run(job["output_dir"], jobs[0]["output_dir"])
    assert "Warning" not in output.replace("Warning: Nearly all", "")
    return output


@pytest.mark.parametrize("tuner", ["full", "lora"])
@pytest.mark.parametrize("tied", [False, True])
def test_one_process_ddp_and_fsdp_take_the_same_steps(tmp_path, tuner, tied):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    ddp = dict(per_device_train_batch_size=6, batch_devices=None)
    output = assert_layouts_agree(model, tmp_path, [ddp, FSDP], tuner_type=tuner)
    assert output.count("on 2 x cpu") == 2 and "Layout:  DDP" in output and "Layout:  FSDP2" in output
    assert len({len(line["completion"]) for line in read_log(tmp_path / "1" / "run", "completions.jsonl")}) > 3


def test_presets_with_a_moving_reference_reused_rollouts_and_recomputation(model_dir, tmp_path):
    layouts = [dict(deepspeed="zero2"), dict(deepspeed="zero3_offload", gradient_checkpointing=True)]
    reference = dict(sync_ref_model=True, ref_model_sync_steps=1, split_dataset_ratio=0.1, num_generations_eval=1)
    reuse = dict(steps_per_generation=2, num_iterations=2, top_entropy_quantile=0.5, entropy_coef=0.1)
    output = assert_layouts_agree(model_dir, tmp_path, layouts, **reference, **reuse)
    assert "FSDP2 with CPU offload, for --deepspeed zero3_offload" in output


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_fsdp_starts_from_earlier_adapters(model_dir, tmp_path, tuner):
    own, other = (save_adapter(model_dir, tmp_path / f"adapter-{seed}", seed) for seed in (1, 2))
    assert_layouts_agree(model_dir, tmp_path, [FSDP], tuner_type=tuner, adapters=[own], ref_adapters=[other])


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2", "qwen3_5", "gemma4"])
def test_fsdp_trains_and_saves_experts_and_hybrids(tmp_path, family):
    assert_layouts_agree(save_model(tmp_path / "model", family), tmp_path, [FSDP], max_steps=1)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "1" / "run" / "last", output_loading_info=True)
    assert not any(report.values())
    assert tensors(tmp_path / "1" / "run" / "last").keys() == tensors(tmp_path / "model").keys()


def test_all_ranks_choose_one_precision_for_a_bfloat16_model(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16)
    assert_layouts_agree(model, tmp_path, [FSDP], torch_dtype=None, max_steps=1)


def train_own_model(job, models):
    with pytest.raises(UserError, match="different models"):
        rlft.rlhf(**job | dict(model=models[int(os.environ["RANK"])]))


def test_ranks_with_different_models_refuse_to_start(model_dir, tmp_path):
    models = [model_dir, save_model(tmp_path / "other", intermediate_size=64)]
    run(2, tmp_path, train_own_model, options(model_dir, tmp_path, **FSDP), models)


def test_ranks_without_prompts_rows_or_slices_join_in(model_dir, tmp_path):
    """Three ranks share one group of two rows, and adapter matrices of one row."""
    settings = dict(num_generations=2, per_device_train_batch_size=2, tuner_type="lora", lora_rank=1, lora_alpha=4)
    assert_layouts_agree(model_dir, tmp_path, [DDP, FSDP], ranks=3, **settings)


def test_a_step_without_any_work_keeps_the_ranks_together(model_dir, tmp_path):
    settings = dict(stop_words=[], max_completion_length=1, overlong_filter=True, max_steps=2)
    jobs = [options(model_dir, tmp_path / str(n), **settings, **layout) for n, layout in enumerate([DDP, FSDP])]
    run(2, tmp_path, train, *jobs)
    assert all([line["grad_norm"] for line in read_log(job["output_dir"])] == [0, 0] for job in jobs)


@pytest.mark.parametrize(("tuner", "dtype"), [("full", "bfloat16"), ("lora", "bfloat16"), ("full", "float16")])
def test_fsdp_in_half_precision_is_close_to_ddp(model_dir, tmp_path, tuner, dtype):
    adapters = [save_adapter(model_dir, tmp_path / "adapter")] * (tuner == "lora")
    job = options(model_dir, tmp_path, **STEPS, tuner_type=tuner, torch_dtype=dtype, adapters=adapters)
    first, second = second_step_in_two_layouts(job | dict(sync_ref_model=True), FSDP, DDP)
    run(2, tmp_path, train, first, second)
    assert_close_moments(first, second, 0.03)


def train_with_gathered_copies(job):
    """As on a GPU with room to spare, where only the engine's self-check runs in lockstep."""
    forward.GATHERED_SHARE["cpu"] = 0.5
    advance = embedded.advance

    def checked(decoder, *rest):
        assert decoder.runner.model.forward.has_whole_weights
        return advance(decoder, *rest)

    embedded.advance = checked
    train(job)


@pytest.mark.parametrize(("family", "tuner"), [("qwen2", "full"), ("gemma3_text", "lora"), ("qwen3_moe", "full")])
def test_sampling_from_a_gathered_copy_changes_nothing(tmp_path, family, tuner):
    model = save_model(tmp_path / "model", family)
    alone, sharded = (options(model, tmp_path / name, **STEPS, tuner_type=tuner) for name in "ab")
    run(1, tmp_path, train, alone)
    assert "Warning" not in run(2, tmp_path, train_with_gathered_copies, sharded | FSDP)
    assert_close_run(sharded["output_dir"], alone["output_dir"])


def watch_memory(job):
    """Record what is held before sharding, after it, and while saving."""
    loaded, buckets, shard, save_file = [], [], backend.shard, tensor_files.save_file
    backend.shard = lambda model, *rest: (loaded.extend(p.device.type for p in model.parameters()), shard(model, *rest))
    tensor_files.FILE_BYTES = 100_000

    def measured(bucket, *arguments, **settings):
        buckets.append(sum(tensor.nbytes for tensor in bucket.values()))
        save_file(bucket, *arguments, **settings)

    tensor_files.save_file = measured
    with trainer_for(job) as trainer:
        trainer.train()
        is_main = trainer.run.reporter.is_main
        assert set(loaded) == {"cpu" if is_main else "meta"}
        assert 0 < max(buckets) <= 100_000 if is_main else not buckets
        for model in (trainer.backend.weights.module, trainer.backend.reference.model):
            assert all(2 * sharding.local(p).numel() == p.numel() for p in model.parameters())


def test_no_rank_but_the_first_loads_or_saves_more_than_its_slices(model_dir, tmp_path):
    job = options(model_dir, tmp_path, fsdp=True)
    run(2, tmp_path, watch_memory, job)
    assert len(list(Path(job["output_dir"], "last").glob("model-*-of-*.safetensors"))) > 2
    loaded = AutoModelForCausalLM.from_pretrained(Path(job["output_dir"], "last"))
    masters = tensors(Path(job["output_dir"], "last", "state"), "master/")
    assert all(torch.equal(weight, masters[f"master/{name}"]) for name, weight in loaded.named_parameters())


def test_peft_loads_an_adapter_that_one_offloading_process_trained(model_dir, tmp_path):
    assert_layouts_agree(model_dir, tmp_path, [dict(fsdp_offload=True)], ranks=1, tuner_type="lora")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "1" / "run" / "last").get_base_model()
    masters = tensors(tmp_path / "1" / "run" / "last" / "state", "master/")
    assert masters and all(torch.equal(loaded.get_parameter(name[7:]), master) for name, master in masters.items())


def train_beside_a_program(first, second):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    rlft.rlhf(**first)
    assert not dist.is_initialized()
    store = f"file://{first['output_dir']}/store"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
    rlft.rlhf(**second)
    assert len(dist.distributed_c10d._world.pg_map) == 1
    dist.barrier()
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_process_groups_and_handlers_are_left_as_they_were(model_dir, tmp_path):
    run(2, tmp_path, train_beside_a_program, *(options(model_dir, tmp_path / name, fsdp=True) for name in "ab"))


@pytest.mark.parametrize(
    ("preset", "tuner", "ranks", "expected"),
    [
        ("zero0", "full", 2, Layout()),
        ("zero1", "full", 2, Layout(sharded=True, stays_gathered=True)),
        ("zero2", "full", 2, Layout(sharded=True, stays_gathered=True)),
        ("zero2", "lora", 2, Layout()),
        ("zero3", "lora", 2, Layout(sharded=True)),
        ("zero3", "full", 1, Layout()),
        ("zero2_offload", "full", 2, Layout(sharded=True, offload=True, stays_gathered=True)),
        ("zero3_offload", "full", 1, Layout(sharded=True, offload=True)),
    ],
)
def test_presets_map_to_layouts(model_dir, tmp_path, monkeypatch, preset, tuner, ranks, expected):
    monkeypatch.setenv("NPROC_PER_NODE", str(ranks))
    assert parse_job(RLHFArguments, options(model_dir, tmp_path, deepspeed=preset, tuner_type=tuner)).layout == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(deepspeed="ds.json"), "zero3_offload"),
        (dict(deepspeed="zero2", fsdp="fsdp2"), "Keep one"),
        (dict(fsdp_offload=True, quant_method="bnb", tuner_type="lora"), "cannot shard"),
    ],
)
def test_impossible_layouts_are_refused(model_dir, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        parse_job(RLHFArguments, options(model_dir, tmp_path, **settings))

"""DPO, KTO and reward models under FSDP2. With a GPU, the two ranks share it over NCCL."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import rlft
from rlft.trainer.preference import TRLAdapter
from tests.checkpoints.comparing import tensors
from tests.distributed import processes
from tests.stages.jobs import LINEAR
from tests.tiny import save_model
from tests.trainer.runs import read_log, relative_error, save_adapter

GPU = torch.cuda.is_available()


def train_and_check_the_layout(*jobs):
    begin = TRLAdapter.on_train_begin

    def check(self, *arguments, **keywords):
        layout, models = self.mesh.layout, (self.trainer.model, getattr(self.trainer, "ref_model", None))
        for weight in self.trainer.optimizer.param_groups[0]["params"]:
            assert weight.dtype == torch.float32 and hasattr(weight, "to_local") == layout.sharded
            assert weight.is_cpu == (layout.offload or self.mesh.device.type == "cpu")
        assert all(
            any(hasattr(w, "to_local") for w in model.parameters()) == layout.sharded for model in models if model
        )
        begin(self, *arguments, **keywords)

    TRLAdapter.on_train_begin = check
    for job in jobs:
        rlft.rlhf(**job)


def logged(folder, name):
    return [line[name] for line in read_log(folder) if name in line]


def assert_same_run(folder, expected, tolerance):
    first, second = (each / "checkpoint-3" for each in (folder, expected))
    assert relative_error(*(tensors(each / "state", "exp_avg/") for each in (first, second))) < tolerance
    for name in "loss", "grad_norm", "eval_loss":
        assert logged(folder, name)[-1] == pytest.approx(logged(expected, name)[-1], rel=tolerance)
    saved, plain = (load_file(next(each.glob("*.safetensors"))) for each in (first, second))
    assert {name: each.dtype for name, each in saved.items()} == {name: each.dtype for name, each in plain.items()}
    assert relative_error(*({name: each.float() for name, each in file.items()} for file in (saved, plain))) < tolerance


@pytest.fixture
def job(options, tmp_path):
    steps = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3, save_steps=2, eval_steps=2)
    return options | LINEAR | steps | dict(val_dataset=options["dataset"] + "#3", add_version=False, max_grad_norm=0.5)


@pytest.mark.parametrize(
    ("method", "tuner", "dtype", "tied", "layout"),
    [
        ("dpo", "full", "float32", False, dict(deepspeed="zero2")),
        ("dpo", "lora", "float32", True, dict(deepspeed="zero3_offload")),
        ("kto", "full", "bfloat16", True, dict(fsdp=True)),
        ("rm", "lora", "float32", False, dict(fsdp=True)),
    ],
)
def test_sharded_ranks_make_the_run_of_ddp_and_resume_it(job, tmp_path, method, tuner, dtype, tied, layout):
    model = save_model(tmp_path / "model", "llama", tie_word_embeddings=tied)
    if method == "rm":  # a new head would be drawn on the device that loads it
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(model)
    if method == "dpo" and tuner == "lora":  # TRL copies it as the reference
        job |= dict(adapters=save_adapter(model, tmp_path / "adapter"))
    job |= dict(rlhf_type=method, tuner_type=tuner, torch_dtype=dtype, model=model)
    ddp, sharded, resumed = (tmp_path / name for name in ("ddp", "sharded", "resumed"))
    jobs = [
        job | dict(output_dir=ddp),
        job | layout | dict(output_dir=sharded),
        job | layout | dict(output_dir=resumed, resume_from_checkpoint=ddp / "checkpoint-2"),
    ]
    processes.run(2, tmp_path, train_and_check_the_layout, *jobs, gpu=GPU)
    for folder in sharded, resumed:
        assert_same_run(folder, ddp, 1e-4 if dtype == "float32" else 0.1)


def test_one_process_offloads(job, tmp_path):
    plain, offloaded = tmp_path / "plain", tmp_path / "offloaded"
    job |= dict(rlhf_type="dpo")
    jobs = job | dict(output_dir=plain), job | dict(output_dir=offloaded, fsdp_offload=True)
    processes.run(1, tmp_path, train_and_check_the_layout, *jobs, gpu=GPU)
    assert_same_run(offloaded, plain, 1e-4)

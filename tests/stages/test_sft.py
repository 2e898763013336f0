"""SFT beside TRL's SFTTrainer."""

import os

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

import rlft
from rlft.arguments.offline import SFTArguments
from rlft.checkpoints.jobs import parse_job
from rlft.model.sharding import sharded_like
from rlft.model.weights import whole
from rlft.pipelines.offline import prepare_offline
from rlft.pipelines.sft import open_trainer
from tests.distributed import processes
from tests.stages.jobs import LINEAR, write
from tests.trainer.runs import read_log, relative_error, save_adapter, trained_gradients

CHATS = [
    {
        "messages": [
            {"role": role, "content": "ab" * (1 + i * turn % 7) + str(i)}
            for turn, role in enumerate(["user", "assistant"] * (1 + i % 3))
        ]
    }
    for i in range(12)
]


@pytest.fixture(params=["full", "lora"])
def job(request, options, tmp_path):
    """Three steps, of which the second ends an epoch and is short."""
    adapter = {"adapters": save_adapter(options["model"], tmp_path / "adapter")} if request.param == "lora" else {}
    batch = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=3, add_version=False)
    return (
        options
        | LINEAR
        | batch
        | adapter
        | dict(dataset=write(tmp_path / "chats.jsonl", CHATS), tuner_type=request.param)
    )


def save_gradients(job, path):
    with open_trainer(prepare_offline(parse_job(SFTArguments, job))) as trainer:
        optimizer, gradients = trainer.backend.optimizer, []
        step = optimizer.step

        def record(*arguments):
            pairs = zip(optimizer.parameters, optimizer.masters, strict=True)
            gathered = [whole(sharded_like(weight, master.grad)) for weight, master in pairs]
            gradients.append(trained_gradients(trainer.backend.weights.module, gathered))
            step(*arguments)

        optimizer.step = record
        trainer.train()
    if os.environ.get("RANK", "0") == "0":
        torch.save(gradients, path)


def trls_steps(job, folder):
    """Its gradients and its logs, on the same tokens. It chooses the order of the rows itself."""
    prepared, gradients = prepare_offline(parse_job(SFTArguments, job)), []
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    model = PeftModel.from_pretrained(model, job["adapters"], is_trainable=True) if "adapters" in job else model
    shared = {name: job[name] for name in (*LINEAR, "per_device_train_batch_size", "gradient_accumulation_steps")}
    plain = dict(use_cpu=not torch.cuda.is_available(), bf16=False, gradient_checkpointing=False, report_to="none")
    schedule = dict(max_steps=3, lr_scheduler_type="constant", adam_beta2=0.95, logging_steps=1, save_strategy="no")

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append(trained_gradients(model, [p.grad for p in model.parameters() if p.requires_grad]))

    rows = Dataset.from_list([example for index in range(len(CHATS)) for example in prepared.rows[index]])
    config = SFTConfig(str(folder), **shared | plain | schedule, dataset_kwargs={"skip_prepare_dataset": True})
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=prepared.tokenizer, callbacks=[Record()])
    trainer.train()
    return gradients, trainer.state.log_history


def test_steps_have_trls_gradient_in_one_process_and_under_fsdp(job, tmp_path):
    expected, log = trls_steps(job, tmp_path / "trl")
    save_gradients(job, tmp_path / "one.pt")
    sharded = job | dict(fsdp=True, gradient_accumulation_steps=2, output_dir=str(tmp_path / "two"))
    assert "Layout:  FSDP2" in processes.run(2, tmp_path, save_gradients, sharded, tmp_path / "two.pt")
    for name in "one.pt", "two.pt":
        for pair in zip(torch.load(tmp_path / name), expected, strict=True):
            assert relative_error(*pair) < 1e-4
    for folder in job["output_dir"], sharded["output_dir"]:
        assert [line["loss"] for line in read_log(folder)] == pytest.approx([line["loss"] for line in log[:3]], 1e-4)


def test_token_accuracy_and_entropy_are_those_of_the_plain_logits(options, tmp_path):
    taught = rlft.sft(**options | dict(max_steps=6, learning_rate=3e-3)).checkpoint
    job = options | dict(model=str(taught), output_dir=str(tmp_path / "again"))
    (line,), rows = read_log(rlft.sft(**job).folder), prepare_offline(parse_job(SFTArguments, job)).rows
    model, hits, entropies = AutoModelForCausalLM.from_pretrained(taught), [], []
    for (example,) in (rows[index] for index in range(len(rows))):
        labels = torch.tensor(example["labels"][1:])
        logits = model(torch.tensor([example["input_ids"]])).logits[0, :-1][labels >= 0]
        hits += (logits.argmax(1) == labels[labels >= 0]).tolist()
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    assert 0 < sum(hits) < len(hits) and line["mean_token_accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert line["entropy"] == pytest.approx(sum(entropies) / len(hits), 1e-4)

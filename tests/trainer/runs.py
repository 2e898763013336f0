"""Small training jobs for tests."""

import json
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.pipelines.prepare import prepare
from rlft.pipelines.rlhf import open_trainer


def checksum(completion_ids, **_):
    """A reward with spread in every group, which depends on the completion alone."""
    return [zlib.crc32(str(list(ids)).encode()) % 100 / 100 for ids in completion_ids]


def write_prompts(folder, count=24):
    path = Path(folder, "prompts.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"prompt": [{"role": "user", "content": f"say {'ab' * (i % 5)}{i}"}]} for i in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def options(model_dir, folder, **overrides):
    """Two groups of four a step. The stop words give uneven lengths, some of them cut."""
    return {
        "model": model_dir,
        "dataset": [write_prompts(folder)],
        "reward_funcs": [checksum],
        "output_dir": str(Path(folder, "run")),
        "add_version": False,
        "report_to": ["none"],
        "tuner_type": "full",
        "torch_dtype": "float32",
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 12,
        "stop_words": list("abcdefghijklmnopqrstuvwxyz0123"),
        "max_steps": 1,
        "logging_steps": 1,
        "lr_scheduler_type": "constant",
        # A large epsilon makes AdamW's step proportional to the gradient, so rounding in tiny gradients stays tiny.
        "adam_epsilon": 1.0,
        "learning_rate": 0.1,
    } | overrides


@contextmanager
def trainer_for(job_options):
    with prepare(parse_job(RLHFArguments, job_options)) as job, open_trainer(job) as trainer:
        yield trainer


def take(trainer):
    """The next step's episodes."""
    return trainer.take(trainer.run.schedule.episodes_in(trainer.run.step))


def advantaged(episodes):
    """Their samples, each with its episode's advantage."""
    return [replace(sample, advantage=each.advantage) for each in episodes for sample in each.samples]


def trained_gradients(model, gradients):
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {name: gradient.detach().cpu().clone() for name, gradient in zip(names, gradients, strict=True)}


def train(trainer):
    """Run every step, and return each one's gradient, before clipping, by parameter name."""
    gradients, step = [], trainer.backend.optimizer.step

    def record(*arguments):
        model = trainer.backend.policies["policy"].model
        gradients.append(trained_gradients(model, [master.grad for master in trainer.backend.optimizer.masters]))
        step(*arguments)

    trainer.backend.optimizer.step = record
    while trainer.run.step < trainer.run.schedule.total_steps:
        trainer.train_step()
    return gradients


def gradients(job_options):
    with trainer_for(job_options) as trainer:
        return train(trainer)


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    flat = [torch.cat([side[name].flatten() for name in expected]).double() for side in (actual, expected)]
    assert flat[1].norm() > 0
    return ((flat[0] - flat[1]).norm() / flat[1].norm()).item()


def read_log(folder, name="logging.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def save_adapter(model_dir, folder, seed=1):
    """A LoRA adapter that changes the model, unlike a new one."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_dir)
    torch.manual_seed(seed)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder)
    return str(folder)

"""Train a step, export, and load the results without rlft."""

import json
from functools import partial
from pathlib import Path

import torch
import transformers
from peft import PeftModel, get_peft_model

import rlft
from rlft.arguments.export import ExportArguments
from rlft.checkpoints.jobs import parse_job
from rlft.pipelines import export
from tests.trainer.runs import options, trainer_for

TOKENS = torch.arange(4, 30)[None]
assert_same = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS.to(model.device), use_cache=False).logits[0].float().cpu()


def load(folder, like=None, adapter=None, **more):
    """With plain transformers and peft, as the class that `like` was published as."""
    [name] = json.loads(Path(like or folder, "config.json").read_text())["architectures"]
    settings = dict(dtype=torch.float32, output_loading_info=True, use_kernels=False)  # which would come from the hub
    model, report = getattr(transformers, name).from_pretrained(folder, **settings, **more)
    assert not report["missing_keys"]
    for module in model.modules():  # or bitsandbytes computes in bfloat16 on some CPUs
        vars(module).update(support_avx512bf16_for_cpu=False)
    return PeftModel.from_pretrained(model, str(adapter)).eval() if adapter else model


def save_peft(model, config, folder, **saving):
    """An adapter of any kind, which changes the model."""
    torch.manual_seed(0)
    model = get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving)
    return model


def brief(model, folder, **overrides):
    short = dict(max_completion_length=3, per_device_train_batch_size=4, tuner_type="lora", beta=0)
    return options(str(model), folder, **short | overrides)


def train(model, folder, **overrides):
    """The last checkpoint, and the logits of the model in the trainer."""
    with trainer_for(brief(model, folder, **overrides)) as trainer:
        trainer.train()
        return Path(folder, "run", "last").resolve(), logits(trainer.backend.policies["policy"].model)


def teach(method, model, folder, **overrides):
    """The checkpoint after one step of sft, dpo or rm."""
    (rows := Path(folder, "rows.jsonl")).write_text('{"prompt": "Q", "chosen": "A", "rejected": "B"}\n')
    job = dict(model=str(model), dataset=str(rows), output_dir=str(Path(folder, method)), report_to="none")
    job |= dict(gradient_accumulation_steps=1, max_steps=1, learning_rate=1e-5) | overrides
    return (rlft.sft(**job) if method == "sft" else rlft.rlhf(rlhf_type=method, **job)).checkpoint


def exported(checkpoint, folder, **overrides):
    return export.run(parse_job(ExportArguments, {"adapters": str(checkpoint), "output_dir": str(folder)} | overrides))

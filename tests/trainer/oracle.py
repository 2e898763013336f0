"""Give TRL's GRPOTrainer the rollouts that rlft sampled, and compare the gradients."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.engines import edit_completions
from tests.trainer.runs import options, train, trained_gradients, trainer_for

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


def both_gradients(model_dir, folder, ours=None, theirs=None, edit=None, adjust_trl=None):
    """Each step's gradient from rlft and from TRL.

    `ours` are rlft's options and `theirs` are TRL's, beyond those that are copied. `edit(completion)` may change what
    the engine returned, and `adjust_trl(trainer)` may change TRL's trainer.
    """
    rollouts = []
    with trainer_for(options(model_dir, folder, **ours or {})) as trainer:
        engine = trainer.source.collector.engine
        edit_completions(engine, lambda _, completion: (edit or replace)(completion))
        step = engine.step

        def record(requests):
            finished = dict(step(requests))  # in the order in which they ended
            completions = [finished[request] for request in requests]
            rollouts.append(
                {
                    "prompt_ids": [list(request.prefix.token_ids) for request in requests],
                    "completion_ids": [completion.token_ids for completion in completions],
                    "logprobs": [completion.logprobs for completion in completions],
                }
            )
            return zip(requests, completions, strict=True)

        engine.step = record
        actual = train(trainer)
    return actual, _trl_gradients(
        trainer.run.schedule.args, Path(folder, "trl"), iter(rollouts), theirs or {}, adjust_trl
    )


def _trl_gradients(args, folder, rollouts, overrides, adjust):
    shared = {
        "optimization": "per_device_train_batch_size gradient_accumulation_steps max_steps learning_rate "
        "lr_scheduler_type weight_decay adam_beta2 adam_epsilon",
        "grpo": "num_generations num_iterations steps_per_generation",
        "sampling": "temperature max_completion_length",
        "objective": "loss_type beta use_bias_correction_kl",
    }
    settings = {name: getattr(getattr(args, group), name) for group, names in shared.items() for name in names.split()}
    quiet = dict(report_to="none", save_strategy="no", logging_strategy="no", disable_tqdm=True)
    plain = dict(use_cpu=not torch.cuda.is_available(), bf16=False, gradient_checkpointing=False, max_grad_norm=0)
    config = GRPOConfig(str(folder), **settings | quiet | plain | overrides)
    model = AutoModelForCausalLM.from_pretrained(args.model.model, dtype=torch.float32)
    if args.model.adapters:
        model = PeftModel.from_pretrained(model, args.model.adapters[0], is_trainable=True)
    gradients = []

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients.append(trained_gradients(model, [parameter.grad for parameter in trained]))
            if args.optimization.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(trained, args.optimization.max_grad_norm)

    trainer = GRPOTrainer(
        model,
        list(args.reward.reward_funcs),
        config,
        Dataset.from_dict({"prompt": ["unused"] * 64}),
        processing_class=AutoTokenizer.from_pretrained(args.model.model),
        callbacks=[Record()],
        rollout_func=lambda prompts, trainer: next(rollouts),
    )
    if adjust:
        adjust(trainer)
    trainer.train()
    return gradients

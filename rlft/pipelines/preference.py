"""`rlft rlhf` with dpo, kto or rm: TRL's trainers on our options, data and run folder."""

import copy
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub.constants
import torch
import trl
from accelerate import DistributedType
from peft import PeftModel
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS
from transformers import PrinterCallback

from rlft.arguments.offline import DPOArguments, OfflineArguments, RMArguments
from rlft.arguments.templates import serving_template
from rlft.data.examples import Examples
from rlft.errors import UserError
from rlft.model.loading import choose_dtype, load_config, load_model
from rlft.model.lora import lora_layers, make_trainable
from rlft.model.sharding import materialize, shard, staged
from rlft.model.transformers_private import use_one_gpu
from rlft.pipelines.offline import OfflineJob, prepare_offline
from rlft.pipelines.training import Result, conclude, joined
from rlft.run.checkpoint import Checkpoints
from rlft.trainer.preference import TRLAdapter
from rlft.trainer.preference_state import TRLOptimizer, TRLState

# TRL's name for each method, and the text columns that its trainer expects.
METHODS = {
    "dpo": ("DPO", ("prompt", "chosen", "rejected")),
    "kto": ("KTO", ("prompt", "completion")),
    "rm": ("Reward", ("chosen", "rejected")),
}


def run(args: OfflineArguments) -> Result | None:
    """Returns None for a dry run."""
    config = load_config(args.model)
    if args.method == "rm" and type(config) not in CLASSIFIERS and not args.model.trust_remote_code:
        raise UserError(f"transformers has no classifier for {config.model_type}. Train rm on another family's model.")
    if not (job := prepare_offline(args)):
        return None
    if args.method == "rm":  # whoever loads the result then renders a conversation as it was in training
        job.tokenizer.chat_template = serving_template(job.tokenizer, args.data)
    with joined(job.course, job.device) as (mesh, folder):
        model, dtype = staged(mesh, partial(_load, job)), choose_dtype(args.model, config, job.device)
        trainer, source = _trainer(job, model, dtype, folder), job.course.source

        def checkpoints() -> Checkpoints:
            state = TRLState(model, job.tokenizer, TRLOptimizer(trainer), dtype=dtype)
            return Checkpoints(folder, job.course, state, mesh)

        run = TRLAdapter(trainer, mesh, checkpoints).train(source.step if source else 0)
    return conclude(run, by_step=True)


def _load(job: OfflineJob, device: torch.device) -> nn.Module:
    args = job.args
    torch.manual_seed(args.optimization.seed)  # of a new score head
    loaded = load_model(args.model, device, classifier=args.method == "rm")
    model = make_trainable(loaded, args.tuner, args.optimization.seed, job.course.source)
    if loaded.get_output_embeddings() in set(lora_layers(model)):
        raise UserError("LoRA on the head is not supported. Take it out of --target_modules, or use --tuner_type full.")
    if args.method == "rm":
        for part in set(loaded.children()) - {loaded.base_model}:
            part.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # attention keeps its rate as a number
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
    return _with_exact_updates(model)


def _with_exact_updates(model: nn.Module) -> nn.Module:
    """What trains is kept in float32, since half precision would round small updates away."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def _trainer(job: OfflineJob, model: nn.Module, dtype: torch.dtype, folder: Path) -> Any:
    (name, columns), layout = METHODS[job.args.method], job.args.layout
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each run
    datasets.disable_progress_bars()
    config = getattr(trl, f"{name}Config")(
        output_dir=str(folder), **_shared_settings(job, dtype), **_own_settings(job.args)
    )
    use_one_gpu(config)
    if layout.sharded:
        config.distributed_state.distributed_type = DistributedType.MULTI_GPU  # or CPUs, or one GPU, would not shard
        config.accelerator_config.gradient_accumulation_kwargs = {"sync_each_batch": True}  # or gradients stay whole
        config.fsdp_plugin_args = {"fsdp_version": 2}
        for layer in lora_layers(model):  # TRL reads the adapter on every rank
            for factor in layer.adapter_layer_names:
                materialize(getattr(layer, factor), job.device)

    def spread(each: nn.Module) -> nn.Module:
        """TRL would put the head in a group of its own, whose hooks its fused loss skips on torch 2.11."""
        if layout.sharded:
            shard(each, layout, job.device, dtype)
        return each

    parts = {"train": job.rows} | ({"eval": job.held_out} if job.held_out else {})
    inputs = {f"{part}_dataset": _stand_ins(part, rows, columns) for part, rows in parts.items()}
    if job.args.method in ("dpo", "kto") and not isinstance(model, PeftModel):
        inputs["ref_model"] = spread(copy.deepcopy(model).requires_grad_(False))
    trainer = getattr(trl, f"{name}Trainer")(model, args=config, processing_class=job.tokenizer, **inputs)
    spread(_with_exact_updates(model))  # TRL halves the adapter of a quantised model
    trainer.data_collator = _with_our_tokens(trainer.data_collator, parts, job.args.method)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _shared_settings(job: OfflineJob, dtype: torch.dtype) -> dict[str, Any]:
    args, optimization = job.args, job.args.optimization
    settings = {each.name: getattr(optimization, each.name) for each in fields(optimization)}  # under the same names
    del settings["warmup_ratio"]
    if not args.data.dataset_shuffle:
        settings["train_sampling_strategy"] = "sequential"
    return (
        settings
        | vars(args.performance)
        | {
            "max_steps": job.course.schedule.total_steps,
            "seed": args.data.data_seed,  # new weights are drawn already, and KTO shuffles by it
            "data_seed": args.data.data_seed,
            "max_length": job.max_length,
            "use_cpu": job.device.type == "cpu",
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "prediction_loss_only": True,
            "remove_unused_columns": False,
            "logging_nan_inf_filter": False,
            # The run does these.
            "logging_strategy": "no",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
    )


def _own_settings(args: OfflineArguments) -> dict[str, Any]:
    if isinstance(args, RMArguments):
        return {"center_rewards_coefficient": args.center_rewards_coefficient}
    settings: dict[str, Any] = {"router_aux_loss_coef": 0.0}
    if isinstance(args, DPOArguments):
        losses = {str(args.loss_type): 1.0} | ({"sft": args.rpo_alpha} if args.rpo_alpha else {})
        return settings | {"beta": args.beta, "loss_type": list(losses), "loss_weights": list(losses.values())}
    return settings | {name: getattr(args, name) for name in ("beta", "desirable_weight", "undesirable_weight")}


def _stand_ins(part: str, rows: Examples, text_columns: tuple[str, ...]) -> datasets.Dataset:
    """Blank rows that name ours. TRL's DPO and KTO take only text, and would add end and BOS tokens of their own."""
    places = range(len(rows))
    table = {"part": [part] * len(rows), "index": places, **{name: [""] * len(rows) for name in text_columns}}
    if "label" in rows[0][0]:  # KTO warns if the weights do not suit their balance
        table["label"] = [rows[index][0]["label"] for index in places]
    return datasets.Dataset.from_dict(table)


def _with_our_tokens(collate: Callable, parts: dict[str, Examples], method: str) -> Callable:
    def collate_ours(stand_ins: list[dict[str, Any]]) -> Any:
        examples = [example for row in stand_ins for example in parts[row["part"]][row["index"]]]
        if method == "kto":  # its baseline is each prompt with a neighbour's reply
            for place, example in enumerate(examples):
                example["KL_completion_ids"] = examples[place - 1]["completion_ids"]
        return collate(examples)

    return collate_ours

"""`rlft sft`, and `rlft rlhf` with dpo, kto or rm: TRL's trainers on our options, data and run folder."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub.constants
import torch
import trl
from peft import PeftModel
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS
from transformers import PrinterCallback
from transformers.utils.logging import disable_progress_bar

from rlft.arguments.checkpoint import serving_template
from rlft.arguments.distributed import Layout
from rlft.arguments.offline import DPOArguments, KTOArguments, OfflineArguments, RMArguments
from rlft.arguments.world import world_size
from rlft.console import as_text, log_to_terminal
from rlft.data.examples import UNTRAINED, Encoder, Examples, load_examples
from rlft.data.template import Template
from rlft.errors import UserError
from rlft.model.loading import choose_dtype, find_device, load_config, load_model, load_tokenizer, stop_token_ids
from rlft.model.lora import lora_layers, make_trainable
from rlft.pipelines.held_out import check_unrecorded, past_of
from rlft.pipelines.prompting import context_length
from rlft.run.checkpoint import Course
from rlft.run.dashboards import check_dashboards
from rlft.run.folder import claimed_folder
from rlft.run.outcome import summary
from rlft.run.reporter import Reporter
from rlft.run.sameness import check_ranks, check_source, examples_digest
from rlft.run.saved import Saved
from rlft.runtime.mesh import Mesh
from rlft.trainer.stage_checkpoints import StageCheckpoints, StageOptimizer
from rlft.trainer.stage_run import StageRun, StageSchedule

logger = logging.getLogger(__name__)

# TRL's name for each method, and the text columns that its trainer expects.
METHODS = {
    "sft": ("SFT", ()),
    "dpo": ("DPO", ("prompt", "chosen", "rejected")),
    "kto": ("KTO", ("prompt", "completion")),
    "rm": ("Reward", ("chosen", "rejected")),
}


@dataclass(frozen=True)
class Result:
    folder: Path
    checkpoint: Path  # the last one
    evaluations: dict[int, dict[str, float]]  # by step


@dataclass(frozen=True)
class _Job:
    args: OfflineArguments
    device: torch.device
    dtype: torch.dtype
    tokenizer: Any
    max_length: int
    parts: dict[str, Examples]  # "train", and "eval" if rows are held out
    schedule: StageSchedule
    digest: str  # of the training rows, in their order
    source: Saved | None  # the checkpoint to resume from


def run(args: OfflineArguments) -> Result | None:
    """Returns None for a dry run."""
    log_to_terminal()
    job = _prepare(args) if args.dry_run else Mesh.prepared(lambda: _prepare(args), args.distributed.ddp_timeout)
    logger.info(_plan(job))
    if args.dry_run:
        print(as_text(_first_row(job)))
        return None
    with Mesh.join(job.device, Layout(), args.distributed.ddp_timeout) as mesh, ExitStack() as stack:
        check_ranks(mesh, job.digest, job.source)
        folder = Path(mesh.on_main(lambda: str(stack.enter_context(claimed_folder(args, job.source)))))
        logger.info("Folder:  %s", folder)
        with mesh.patient():
            model = mesh.together(lambda: _load(job))
        trainer = _trainer(job, model, folder)
        optimizer = StageOptimizer(trainer, mesh)
        course = Course(job.digest, job.parts["train"].split, job.schedule)
        checkpoints = StageCheckpoints(folder, args, course, model, job.tokenizer, optimizer, dtype=job.dtype)
        stage = StageRun(trainer, Reporter(folder, job.schedule, mesh.is_main), checkpoints)
        if job.source:
            stage.resume(job.source)
        checkpoints.start_from(stage.progress())
        with stage.reporter:
            stage.train()
    result = Result(folder, checkpoints.path(stage.step), {each.step: each.metrics for each in stage.evaluations})
    if mesh.is_main:
        was_finished = job.source is not None and job.source.step == stage.step
        print(as_text(summary(result.checkpoint, stage.evaluations, course.split.since, was_finished)))
    return result


def _prepare(args: OfflineArguments) -> _Job:
    check_dashboards(args.output)
    device, config, tokenizer = find_device(), load_config(args.model), load_tokenizer(args.model)
    if args.method == "rm" and type(config) not in CLASSIFIERS and not args.model.trust_remote_code:
        raise UserError(f"transformers has no classifier for {config.model_type}. Train rm on another family's model.")
    limit = min(context_length(config), args.data.max_length or context_length(config))
    every_turn = getattr(args, "loss_scale", None) == "default"
    encoder = Encoder(Template(args.data, tokenizer), stop_token_ids(args.model, tokenizer), limit, every_turn)
    source = args.resume_source()
    past = past_of(args.data, args.model, tokenizer, source)
    train, held_out = load_examples(args.data, encoder, getattr(encoder, args.method), past)
    if args.method == "rm":  # whoever loads the result then renders a conversation as it was in training
        tokenizer.chat_template = serving_template(tokenizer, args.data)
    parts, schedule = {"train": train} | ({"eval": held_out} if held_out else {}), StageSchedule(args, len(train))
    digest = examples_digest(train, args.data)
    if source:
        check_source(source, schedule, digest)
        check_unrecorded(args.data, source, past, digest)
    dtype = choose_dtype(args.model, config, device)
    return _Job(args, device, dtype, tokenizer, limit, parts, schedule, digest, source)


def _load(job: _Job) -> nn.Module:
    args = job.args
    torch.manual_seed(args.optimization.seed)  # of a new score head
    loaded = load_model(args.model, job.device, classifier=args.method == "rm")
    model = make_trainable(loaded, args.tuner, args.optimization.seed, job.source)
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
    """What trains is kept in float32, since half precision would round small updates away. Passes use autocast."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def _trainer(job: _Job, model: nn.Module, folder: Path) -> Any:
    name, columns = METHODS[job.args.method]
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each run
    datasets.disable_progress_bars()
    disable_progress_bar()
    config = getattr(trl, f"{name}Config")(output_dir=str(folder), **_shared_settings(job), **_own_settings(job.args))
    config._n_gpu = min(config.n_gpu, 1)  # one GPU for each process, however many it can see
    inputs = {f"{part}_dataset": _stand_ins(part, rows, columns) for part, rows in job.parts.items()}
    if job.args.method in ("dpo", "kto") and not isinstance(model, PeftModel):
        inputs["ref_model"] = copy.deepcopy(model).requires_grad_(False)
    trainer = getattr(trl, f"{name}Trainer")(model, args=config, processing_class=job.tokenizer, **inputs)
    _with_exact_updates(model)  # TRL halves the adapter of a quantised model
    trainer.data_collator = _with_our_tokens(trainer.data_collator, job)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _shared_settings(job: _Job) -> dict[str, Any]:
    args, optimization = job.args, job.args.optimization
    settings = {each.name: getattr(optimization, each.name) for each in fields(optimization)}  # under the same names
    del settings["warmup_ratio"]
    if not args.data.dataset_shuffle:
        settings["train_sampling_strategy"] = "sequential"
    return settings | {
        "max_steps": job.schedule.total_steps,
        "seed": args.data.data_seed,  # new weights are drawn already, and KTO shuffles by it
        "data_seed": args.data.data_seed,
        "max_length": job.max_length,
        "use_cpu": job.device.type == "cpu",
        "bf16": job.dtype == torch.bfloat16,
        "fp16": job.dtype == torch.float16,
        "per_device_eval_batch_size": args.evaluation.per_device_eval_batch_size,
        "prediction_loss_only": True,
        "remove_unused_columns": False,
        "logging_nan_inf_filter": False,
        # StageRun does these.
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _own_settings(args: OfflineArguments) -> dict[str, Any]:
    if isinstance(args, RMArguments):
        return {"center_rewards_coefficient": args.center_rewards_coefficient}
    settings: dict[str, Any] = {"router_aux_loss_coef": 0.0}
    if isinstance(args, DPOArguments):
        losses = {str(args.loss_type): 1.0} | ({"sft": args.rpo_alpha} if args.rpo_alpha else {})
        return settings | {"beta": args.beta, "loss_type": list(losses), "loss_weights": list(losses.values())}
    if isinstance(args, KTOArguments):
        return settings | {name: getattr(args, name) for name in ("beta", "desirable_weight", "undesirable_weight")}
    return settings | {"dataset_kwargs": {"skip_prepare_dataset": True}}


def _stand_ins(part: str, rows: Examples, text_columns: tuple[str, ...]) -> datasets.Dataset:
    """Blank rows that name ours. TRL's DPO and KTO take only text, and would add end and BOS tokens of their own."""
    places = range(len(rows))
    table = {"part": [part] * len(rows), "index": places, **{name: [""] * len(rows) for name in text_columns}}
    if "label" in rows[0][0]:  # KTO warns if the weights do not suit their balance
        table["label"] = [rows[index][0]["label"] for index in places]
    return datasets.Dataset.from_dict(table)


def _with_our_tokens(collate: Callable, job: _Job) -> Callable:
    def collate_ours(stand_ins: list[dict[str, Any]]) -> Any:
        examples = [example for row in stand_ins for example in job.parts[row["part"]][row["index"]]]
        if job.args.method == "kto":  # its baseline is each prompt with a neighbour's reply
            for place, example in enumerate(examples):
                example["KL_completion_ids"] = examples[place - 1]["completion_ids"]
        return collate(examples)

    return collate_ours


def _plan(job: _Job) -> str:
    args, schedule = job.args, job.schedule
    overlong = sum(part.dropped for part in job.parts.values())
    dropped = f", {overlong:,} dropped for being over {job.max_length:,} tokens" if overlong else ""
    resumed = f"\nResumes: step {job.source.step:,}, from {job.source.path}" if job.source else ""
    return (
        f"Model:   {args.model.model}, {str(job.dtype).removeprefix('torch.')} ({args.tuner.tuner_type})\n"
        f"Data:    {schedule.prompt_count:,} rows, {len(job.parts.get('eval', ())):,} held out{dropped}\n"
        f"Plan:    {args.method}, {schedule.total_steps:,} steps of {args.step_rows} rows "
        f"on {world_size()} x {job.device.type}{resumed}"
    )


def _first_row(job: _Job) -> str:
    lines = []
    for example in job.parts["train"][0]:
        for name, value in example.items():
            shown = job.tokenizer.decode([i for i in value if i != UNTRAINED]) if isinstance(value, list) else value
            lines.append(f"{name.removesuffix('_ids')}: {shown!r}")
    return "\n".join(lines)

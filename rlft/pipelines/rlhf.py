"""`rlft rlhf`: build the parts of a training job, and run it."""

import logging
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.utils.logging import disable_progress_bar

from rlft.arguments.offline import OfflineArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.micro_batches import Passes
from rlft.backends.transformers.optimizer import Optimizer
from rlft.backends.transformers.reference import Reference, make_reference
from rlft.backends.transformers.teacher import Teacher, load_teacher
from rlft.console import as_text, log_to_terminal
from rlft.engines.engine import Engine
from rlft.engines.factory import check_engine, make_engine
from rlft.engines.vllm.colocated import ColocatedEngine
from rlft.errors import UserError
from rlft.model.loading import load_model
from rlft.model.lora import TRAINED, make_trainable
from rlft.model.policy import Policy
from rlft.model.sharding import reshard, shard, staging_device
from rlft.pipelines.prepare import Prepared, prepare
from rlft.pipelines.prompting import sampling_of
from rlft.run.checkpoint import Checkpoints, Course
from rlft.run.folder import claimed_folder
from rlft.run.outcome import summary
from rlft.run.reporter import Reporter
from rlft.run.sameness import check_ranks
from rlft.run.saved import Saved
from rlft.run.stopwatch import Stopwatch
from rlft.runtime.mesh import Mesh
from rlft.trainer.distillation import Distillation
from rlft.trainer.evaluation import Evaluation
from rlft.trainer.experience import Experience
from rlft.trainer.loop import Trainer
from rlft.trainer.offload import offloaded
from rlft.trainer.sampler import Sampler
from rlft.trainer.update import Update

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    folder: Path
    checkpoint: Path  # the last one
    evaluations: list[Evaluation]


def run(args: RLHFArguments | OfflineArguments) -> Any:
    """Returns a Result, or None for a dry run."""
    if isinstance(args, OfflineArguments):
        from rlft.pipelines import stages

        return stages.run(args)
    log_to_terminal()
    if args.dry_run:  # one process, whatever the layout
        from rlft.pipelines import dry_run

        with prepare(args) as job:
            return dry_run.run(job)
    with ExitStack() as stack:
        job = Mesh.prepared(lambda: stack.enter_context(prepare(args)), args.distributed.ddp_timeout)
        with grpo_trainer(job) as trainer:
            trainer.train()
    folder = trainer.reporter.folder
    result = Result(folder, trainer.checkpoints.path(trainer.step), trainer.evaluations)
    if trainer.reporter.is_main:
        was_finished = job.source is not None and job.source.step == trainer.step
        print(as_text(summary(result.checkpoint, result.evaluations, job.prompts.split.since, was_finished)))
    return result


@contextmanager
def grpo_trainer(job: Prepared) -> Iterator[Trainer]:
    args = job.args
    max_length = check_engine(args, job.config, [job.prompts, job.held_out], job.max_prompt_length)
    with Mesh.join(job.device, args.layout, args.distributed.ddp_timeout) as mesh, ExitStack() as stack:
        check_ranks(mesh, job.digest, job.source)
        folder = Path(mesh.on_main(lambda: str(stack.enter_context(claimed_folder(args, job.source)))))
        model, reference = _load_models(args, mesh, job.source)
        policy = _policy(model, TRAINED, args, mesh)
        optimizer = Optimizer(model.parameters(), args.optimization, mesh, policy.dtype)
        passes = Passes(policy, args.performance, optimizer)
        frozen = _policy(reference.model, reference.adapter, args, mesh) if reference else None
        reference_passes = Passes(frozen, args.performance, optimizer) if frozen else None
        teacher = _teacher(args, passes) if job.has_teacher else None
        update = Distillation(args, teacher) if teacher and args.rlhf_type == "gkd" else Update(args, passes, teacher)
        disable_progress_bar()  # saving would draw over ours
        logger.info(_plan(job, policy, optimizer, folder))
        engine = stack.enter_context(closing(make_engine(args, model, job.tokenizer, max_length)))
        sampler, reporter = _sampler(job, engine, model, optimizer), Reporter(folder, job.schedule, mesh.is_main)
        experience = Experience(args, job.prompts, job.schedule, sampler, passes, reference_passes, teacher, reporter)
        course = Course(job.digest, job.prompts.split, job.schedule)
        checkpoints = Checkpoints(folder, args, course, model, job.tokenizer, optimizer, reference)
        parts = sampler, experience, update, optimizer, reference, job.held_out, reporter, checkpoints
        trainer = Trainer(args, job.schedule, *parts)
        if job.source:
            trainer.resume(job.source)
        checkpoints.start_from(trainer.progress())
        with closing(experience), reporter:
            yield trainer


def _load_models(args: RLHFArguments, mesh: Mesh, source: Saved | None) -> tuple[nn.Module, Reference | None]:
    def load(device: torch.device) -> tuple[nn.Module, Reference | None]:
        model = make_trainable(load_model(args.model, device), args.tuner, args.optimization.seed, source)
        return model, make_reference(args, model, device)

    model, reference = _staged(load, mesh)
    for each in dict.fromkeys([model, reference.model if reference else model]):
        _spread(each, mesh)
    return model, reference


def _teacher(args: RLHFArguments, student: Passes) -> Teacher:
    own, mesh = student.policy.model, student.mesh
    model, adapter = _staged(partial(load_teacher, args, own), mesh)
    if model is not own:
        _spread(model, mesh)
    return Teacher(_policy(model, adapter, args, mesh), student, args)


def _staged(load: Callable[[torch.device], T], mesh: Mesh) -> T:
    with warnings.catch_warnings(), mesh.patient():
        warnings.filterwarnings("ignore", ".* to a meta parameter")  # an adapter's values come from the first rank too
        return mesh.together(partial(load, staging_device(mesh.layout, mesh.device)))


def _spread(model: nn.Module, mesh: Mesh) -> None:
    """NCCL does not notice tensors whose sizes differ between ranks."""
    tensors = [(name, each.shape, each.dtype) for name, each in (*model.named_parameters(), *model.named_buffers())]
    if len(set(mesh.gather([zlib.crc32(repr(tensors).encode())]))) > 1:
        raise UserError("The ranks have loaded different models. Every machine needs the same files and versions.")
    if mesh.layout.sharded:
        shard(model, mesh.layout, mesh.device)


def _policy(model: nn.Module, adapter: str | None, args: RLHFArguments, mesh: Mesh) -> Policy:
    policy = Policy(model, mesh.device, args.performance, adapter)
    reshard(model)  # after its start-up check
    return policy


def _sampler(job: Prepared, engine: Engine, model: nn.Module, optimizer: Optimizer) -> Sampler:
    args, mesh = job.args, optimizer.mesh
    sampling = sampling_of(args.sampling, args.model, job.tokenizer)
    make_room = partial(offloaded, args.engine, model, optimizer.adamw)
    shares_engine = mesh.size > 1 and (args.engine.mode == "server" or args.engine.vllm_tensor_parallel_size > 1)
    takes_turns = mesh.size > 1 and job.turns is not None
    alone = not (mesh.layout.sharded or shares_engine or takes_turns or args.engine.offload_model)
    pause = engine.paused if isinstance(engine, ColocatedEngine) else nullcontext
    parts = engine, sampling, job.tokenizer, job.rewards, mesh, Stopwatch(), job.schedule.total_steps
    return Sampler(*parts, make_room, pause, alone, job.turns)


def _plan(job: Prepared, policy: Policy, optimizer: Optimizer, folder: Path) -> str:
    args, mesh = job.args, optimizer.mesh
    trained = sum(parameter.numel() for parameter in optimizer.parameters)
    overlong = sum(part.dropped for part in (job.prompts, job.held_out) if part is not None)
    dropped = f", {overlong:,} dropped for being over {job.max_prompt_length:,} tokens" if overlong else ""
    path = ["packed" if policy.packed else "padded", *["fused layers"] * policy.fused]
    preset = f", for --deepspeed {args.distributed.deepspeed}" if args.distributed.deepspeed else ""
    resumed = f"\nResumes: step {job.source.step:,}, from {job.source.path}" if job.source else ""
    teacher = f"Teacher: {args.distillation.teacher_model or 'the policy, reading teacher_prompt'}\n" * job.has_teacher
    return (
        f"Model:   {args.model.model}, {str(policy.dtype).removeprefix('torch.')}, "
        f"{trained:,} weights trained ({args.tuner.tuner_type})\n{teacher}"
        f"Device:  {mesh.size} x {mesh.device.type} ({', '.join(path)}), {args.engine.mode} engine\n"
        f"Layout:  {mesh.layout.describe(mesh.size)}{preset}\n"
        f"Data:    {len(job.prompts):,} prompts, {len(job.held_out or ()):,} held out{dropped}\n"
        f"Plan:    {job.schedule.total_steps:,} steps of {args.batch.step_rows} completions, "
        f"sampled {args.batch.prompts_per_rollout} prompts x {args.grpo.num_generations} at a time\n"
        f"Folder:  {folder}{resumed}"
    )

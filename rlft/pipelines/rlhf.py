"""`rlft rlhf`: build the parts of a training job, and run it."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from rlft.arguments.rlhf import RLHFArguments
from rlft.console import as_text, log_to_terminal
from rlft.model.loading import load_model
from rlft.model.lora import make_trainable
from rlft.model.policy import Policy
from rlft.pipelines.prepare import Prepared, prepare
from rlft.pipelines.prompting import sampling_of
from rlft.rollout.factory import check_engine, make_engine
from rlft.trainer.evaluation import Evaluation
from rlft.trainer.experience import Experience
from rlft.trainer.loop import Trainer
from rlft.trainer.offload import offloaded
from rlft.trainer.optimizer import Optimizer
from rlft.trainer.passes import Passes
from rlft.trainer.reference import make_reference
from rlft.trainer.reporter import Reporter
from rlft.trainer.run_folder import create_run_folder, write_args
from rlft.trainer.sampler import Sampler
from rlft.trainer.stopwatch import Stopwatch
from rlft.trainer.update import Update
from rlft.trainer.world import World

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    folder: Path
    checkpoint: Path  # the last one
    evaluations: list[Evaluation]


def run(args: RLHFArguments) -> Result | None:
    """Returns None for a dry run."""
    log_to_terminal()
    with prepare(args) as job:
        if args.dry_run:
            from rlft.pipelines import dry_run

            dry_run.run(job)
            return None
        return METHODS[args.rlhf_type](job)


def run_grpo(job: Prepared) -> Result:
    with grpo_trainer(job) as trainer:
        trainer.train()
    folder = trainer.reporter.folder
    result = Result(folder, folder / f"checkpoint-{trainer.step}", trainer.evaluations)
    if trainer.reporter.is_main:
        print(as_text(_outcome(result)))
    return result


METHODS = {"grpo": run_grpo}


@contextmanager
def grpo_trainer(job: Prepared) -> Iterator[Trainer]:
    args, device = job.args, job.device
    max_length = check_engine(args, job.config, [job.prompts, job.held_out])
    world = World.join(device)
    folder = Path(world.gather([str(create_run_folder(args.output))] if world.is_main else [])[0])
    model = make_trainable(load_model(args.model, device), args.tuner, args.optimization.seed)
    reference = make_reference(args, model, device)
    policy = Policy(model, device, args.performance)
    optimizer = Optimizer(model.parameters(), args.optimization, world, policy.dtype)
    passes = Passes(policy, args.performance, optimizer)
    reference_passes = reference and Passes(
        Policy(reference.model, device, args.performance, reference.adapter), args.performance, optimizer
    )
    disable_progress_bar()  # saving would draw over ours
    logger.info(_plan(job, policy, optimizer, folder))
    with (
        closing(make_engine(args, model, job.tokenizer, max_length)) as engine,
        Reporter(folder, job.schedule, world.is_main) as reporter,
    ):
        if world.is_main:
            write_args(folder, args)
        make_room = partial(offloaded, args.engine, model, optimizer.adamw)
        sampler = Sampler(
            engine,
            sampling_of(args.sampling, args.model, job.tokenizer),
            job.tokenizer,
            job.rewards,
            world,
            Stopwatch(),
            job.schedule.total_steps,
            make_room,
        )
        experience = Experience(args, job.prompts, job.schedule, sampler, passes, reference_passes, reporter)
        update = Update(args, passes)
        yield Trainer(args, job.schedule, sampler, experience, update, optimizer, reference, job.held_out, reporter)
    world.leave()


def _plan(job: Prepared, policy: Policy, optimizer: Optimizer, folder: Path) -> str:
    args, world = job.args, optimizer.world
    trained = sum(parameter.numel() for parameter in optimizer.parameters)
    overlong = sum(part.dropped for part in (job.prompts, job.held_out) if part is not None)
    dropped = f", {overlong:,} dropped for being over {job.max_prompt_length:,} tokens" if overlong else ""
    path = ["packed" if policy.packed else "padded", *["fused layers"] * policy.fused]
    return (
        f"Model:   {args.model.model}, {str(policy.dtype).removeprefix('torch.')}, "
        f"{trained:,} weights trained ({args.tuner.tuner_type})\n"
        f"Device:  {world.size} x {world.device.type} ({', '.join(path)}), {args.engine.mode} engine\n"
        f"Data:    {len(job.prompts):,} prompts, {len(job.held_out or ()):,} held out{dropped}\n"
        f"Plan:    {job.schedule.total_steps:,} steps of {args.batch.step_rows} completions, "
        f"sampled {args.batch.prompts_per_rollout} prompts x {args.grpo.num_generations} at a time\n"
        f"Folder:  {folder}"
    )


def _outcome(result: Result) -> str:
    lines = []
    if result.evaluations:
        first, last = result.evaluations[0], result.evaluations[-1]
        lines += [
            f"Held-out reward: {first.reward:.3f} at step {first.step}, {last.reward:.3f} at step {last.step}",
            f"Prompt: {last.prompt}",
            f"Before: {first.reply}",
            f"After:  {last.reply}",
        ]
    return "\n".join(["", *lines, f"Model saved in {result.checkpoint}"])

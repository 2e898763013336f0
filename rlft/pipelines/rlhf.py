"""`rlft rlhf`: build the parts of a training job, and run it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pkgutil import resolve_name

from rlft.arguments.offline import OfflineArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.backend import TransformersBackend
from rlft.console import log_to_terminal
from rlft.engines.factory import check_engine, make_engine
from rlft.pipelines import dry_run
from rlft.pipelines.prepare import Prepared, prepare
from rlft.pipelines.prompting import sampling_of
from rlft.pipelines.training import Result, conclude, describe_data, joined
from rlft.run.checkpoint import Checkpoints
from rlft.run.run import Run
from rlft.runtime.mesh import Mesh
from rlft.trainer.collector import Collector
from rlft.trainer.distillation import Distillation
from rlft.trainer.grpo import GRPO
from rlft.trainer.loop import Trainer
from rlft.trainer.rollouts import Rollouts

logger = logging.getLogger(__name__)


def run(args: RLHFArguments | OfflineArguments) -> Result | None:
    """Returns None for a dry run."""
    if isinstance(args, OfflineArguments):
        return resolve_name("rlft.pipelines.preference:run")(args)  # TRL is slow to import
    log_to_terminal()
    if args.dry_run:  # one process, whatever the layout
        with prepare(args) as job:
            dry_run.run(job)
        return None
    with ExitStack() as stack:
        job = Mesh.prepared(lambda: stack.enter_context(prepare(args)), args.distributed.ddp_timeout)
        with open_trainer(job) as trainer:
            trainer.train()
    return conclude(trainer.run)


@contextmanager
def open_trainer(job: Prepared) -> Iterator[Trainer]:
    args, course = job.args, job.course
    max_length = check_engine(args, job.config, [job.prompts, job.held_out], job.max_prompt_length)
    logger.info(_plan(job))
    with joined(course, job.device) as (mesh, folder):
        backend = TransformersBackend(args, job.tokenizer, mesh, course.source, job.has_teacher)
        method = Distillation(args, backend) if args.rlhf_type == "gkd" else GRPO(args, backend, job.has_teacher)
        with closing(make_engine(args, backend.weights, job.tokenizer, max_length, mesh)) as engine:
            run = Run(Checkpoints(folder, course, backend.state, mesh))
            sampling, steps = sampling_of(args.sampling, args.model, job.tokenizer), course.schedule.total_steps
            collector = Collector(engine, job.harness, sampling, job.rewards, steps, run.stopwatch)
            rollouts = Rollouts(args, job.prompts, job.held_out, collector, run, job.tokenizer, job.has_teacher)
            with closing(collector), run.reporter:
                yield Trainer(run, rollouts, method, backend)


def _plan(job: Prepared) -> str:
    args = job.args
    teacher = f"Teacher: {args.distillation.teacher_model or 'the policy, reading teacher_prompt'}\n" * job.has_teacher
    return (
        f"{teacher}{describe_data('prompts', job.prompts, job.held_out, job.max_prompt_length)}\n"
        f"Plan:    {job.course.schedule.total_steps:,} steps of {args.batch.step_rows} completions, sampled "
        f"{args.batch.prompts_per_rollout} prompts x {args.grpo.num_generations} at a time"
        f" on the {args.engine.mode} engine"
    )

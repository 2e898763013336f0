"""The loop of GRPO and GKD."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

import torch

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.optimizer import Optimizer
from rlft.backends.transformers.reference import Reference
from rlft.data.prompt import Prompt
from rlft.model.memory import GIB
from rlft.run.checkpoint import Checkpoints
from rlft.run.health import check_engine
from rlft.run.outcome import forget_replies
from rlft.run.progress import Progress
from rlft.run.reporter import Reporter
from rlft.run.saved import Saved
from rlft.run.schedule import Schedule
from rlft.run.stopping import saved_on_stop
from rlft.trainer.evaluation import Evaluation, evaluate
from rlft.trainer.experience import Experience
from rlft.trainer.sampler import Sampler
from rlft.trainer.update import Update

logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    args: RLHFArguments
    schedule: Schedule
    sampler: Sampler
    experience: Experience
    update: Update
    optimizer: Optimizer
    reference: Reference | None
    held_out: Sequence[Prompt] | None
    reporter: Reporter
    checkpoints: Checkpoints
    step: int = 0  # optimizer steps done
    evaluations: list[Evaluation] = field(default_factory=list)

    def train(self) -> None:
        progress = self.progress()
        with saved_on_stop(self.checkpoints, lambda: progress):
            while True:
                if not progress.is_evaluated:
                    self.evaluate()
                if self.schedule.saves(self.step):
                    self.checkpoints.save(progress, resumable=not self.args.checkpoint.save_only_model)
                if self.step >= self.schedule.total_steps:
                    break
                self.optimizer.mesh.heed_signals()
                self.train_step()
                progress = self.progress()

    def train_step(self) -> None:
        started, stopwatch, grpo = perf_counter(), self.sampler.stopwatch, self.args.grpo
        rows = self.experience.take(self.step)
        with self.sampler.computing("update"):
            gradient = self.update.compute_gradient(rows, meanwhile=self.experience.catch_up)
        gap = check_engine(rows, gradient.logprobs, grpo.max_logprob_gap)
        self.experience.remember_policy(gradient.logprobs)

        learning_rate = self.schedule.learning_rate(self.step)
        with self.sampler.computing("update"):
            if self.reporter.health.allows_step(gradient.norm):
                self.optimizer.step(learning_rate, gradient.norm)
                self.sampler.stale = True
        self.step += 1
        if self.reference and grpo.sync_ref_model and self.step % grpo.ref_model_sync_steps == 0:
            self.reference.move_toward_policy(grpo.ref_model_mixup_alpha)

        metrics = gradient.metrics | gap | {"grad_norm": gradient.norm, "learning_rate": learning_rate}
        if self.optimizer.mesh.device.type == "cuda":
            metrics["memory(GiB)"] = torch.cuda.max_memory_allocated() / GIB
        self.reporter.note(metrics | stopwatch.take() | {"step_time": perf_counter() - started})
        self.reporter.finish_step(self.step)

    def evaluate(self) -> None:
        if self.held_out and self.schedule.evaluates(self.step):
            self.experience.settle()
            evaluation = evaluate(self.args, self.held_out, self.experience, self.step)
            self.evaluations.append(evaluation)
            forget_replies(self.evaluations, self.checkpoints.course.split.since)
            self.reporter.log(self.step, evaluation.metrics)
            headlines = "  ".join(f"held-out {name} {value:.4g}" for name, value in evaluation.headlines.items())
            logger.info("step %d/%d  %s", self.step, self.schedule.total_steps, headlines)

    def progress(self) -> Progress:
        """The state between two steps. It shares `evaluations`, so one that finishes later is part of it."""
        experience, states = self.experience, (self.optimizer.state(), self.reporter.state())
        return Progress(self.step, experience.position, list(experience.queue), self.evaluations, *states)

    def resume(self, source: Saved) -> None:
        saved = self.checkpoints.restore(source)
        self.step, self.evaluations = saved.step, saved.evaluations
        self.experience.position, self.experience.queue = saved.position, saved.queue
        self.reporter.load_state(saved.reporter, saved.step)

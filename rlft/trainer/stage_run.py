"""Drives one of TRL's trainers, so that it logs, evaluates, saves, stops and resumes as a GRPO run does."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from rlft.errors import CollectiveError, RunError
from rlft.model.attention import SDPA_KERNELS
from rlft.run.progress import Progress
from rlft.run.reporter import Reporter
from rlft.run.saved import Saved
from rlft.run.schedule import Schedule
from rlft.run.stopping import saved_on_stop
from rlft.trainer.evaluation import Evaluation
from rlft.trainer.stage_checkpoints import StageCheckpoints

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageSchedule(Schedule):
    """TRL's trainers keep a short last batch."""

    args: Any

    def __post_init__(self) -> None:
        pass

    @property
    def steps_per_epoch(self) -> float:
        return math.ceil(self.prompt_count / self.args.step_rows)


@dataclass(eq=False)
class StageRun(TrainerCallback):
    """The trainer takes the steps. Its own schedule, logs and checkpoints are off."""

    trainer: Any
    reporter: Reporter
    checkpoints: StageCheckpoints
    step: int = 0  # optimizer steps done
    evaluations: list[Evaluation] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.schedule, self.optimizer = self.reporter.schedule, self.checkpoints.optimizer
        self.mesh = self.optimizer.mesh
        self.trainer.add_callback(self)

    def train(self) -> None:
        self._finished = self.progress()
        with saved_on_stop(self.checkpoints, lambda: self._finished), sdpa_kernel(SDPA_KERNELS):
            if not self._fits_in_memory():
                raise (RunError if self.mesh.size == 1 else CollectiveError)(
                    "Out of GPU memory. Lower --per_device_train_batch_size, and raise --gradient_accumulation_steps "
                    "by as much to resume. Or lower --max_length."
                )

    def progress(self) -> Progress:
        return Progress(self.step, 0, [], self.evaluations, self.optimizer.state(), self.reporter.state())

    def resume(self, source: Saved) -> None:
        saved = self.checkpoints.restore(source)
        self.step, self.evaluations = saved.step, saved.evaluations
        self.reporter.load_state(saved.reporter, saved.step)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._between_steps()

    def on_step_begin(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        self._step_began, self._rate = perf_counter(), self.schedule.learning_rate(self.step)
        for group in optimizer.param_groups:
            group["lr"] = self._rate

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.mesh.heed_signals()

    on_prediction_step = on_substep_end

    def on_pre_optimizer_step(self, config: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """AdamW leaves a weight without a gradient as it is. In float16 the trainer skips such a step itself."""
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if not (config.fp16 or nn.utils.get_total_norm(gradients).isfinite()):
            model.zero_grad()

    def on_step_end(self, _config: Any, _state: Any, control: Any, **_: Any) -> None:
        control.should_log = True  # the reporter averages over steps

    def on_log(self, config: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        metrics = {name: value for name, value in logs.items() if not name.endswith(("epoch", "num_tokens", "second"))}
        if "eval_loss" in metrics:
            self.evaluations.append(Evaluation(self.step, metrics))
            self.reporter.log(self.step, metrics)
            logger.info("step %d/%d  held-out loss %.4g", self.step, self.schedule.total_steps, metrics["eval_loss"])
        elif "loss" in metrics:
            self.reporter.health.allows_step(metrics["loss" if config.fp16 else "grad_norm"])
            self.step += 1
            self.reporter.note(metrics | {"learning_rate": self._rate, "step_time": perf_counter() - self._step_began})
            self.reporter.finish_step(self.step)
            self._finished = self.progress()
            self._between_steps()

    def _between_steps(self) -> None:
        if self.trainer.eval_dataset and self.schedule.evaluates(self.step) and not self._finished.is_evaluated:
            self.trainer.evaluate()
        if self.schedule.saves(self.step):
            self.checkpoints.save(self._finished, resumable=not self.schedule.args.checkpoint.save_only_model)
        if self.step < self.schedule.total_steps:
            self.mesh.heed_signals()

    def _fits_in_memory(self) -> bool:
        """Returns instead of raising, because the error holds the step's activations and saving needs room."""
        try:
            self._take_steps()
        except torch.OutOfMemoryError:
            self.trainer.model.zero_grad()
            return False
        return True

    def _take_steps(self) -> None:
        if not self.step:
            self.trainer.train()
        elif self.step == self.schedule.total_steps:  # the trainer would take one more
            self._between_steps()
        else:
            # All else is restored already: the trainer only has to find its place in the data.
            state = TrainerState(global_step=self.step, train_batch_size=self.trainer.args.train_batch_size)
            state.compute_steps(self.trainer.args, self.schedule.total_steps)
            self.trainer._load_from_checkpoint = lambda _: None
            with ExitStack() as stack:
                folder = self.mesh.together(lambda: _saved_aside(state, stack))
                self.trainer.train(resume_from_checkpoint=folder)


def _saved_aside(state: TrainerState, stack: ExitStack) -> str:
    try:
        folder = stack.enter_context(TemporaryDirectory())
        state.save_to_json(str(Path(folder, TRAINER_STATE_NAME)))
    except OSError as error:
        raise RunError(f"Cannot write a temporary file ({error}). Set TMPDIR.") from None
    return folder

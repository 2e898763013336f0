"""Runs inside one of TRL's trainers, so that it evaluates, logs and saves as a GRPO run does."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from rlft.arguments.stages import StageArguments
from rlft.errors import RunError
from rlft.model.lora import causal_lm
from rlft.model.weights import policy_weights
from rlft.trainer import run_folder
from rlft.trainer.reporter import Reporter
from rlft.trainer.schedule import Schedule
from rlft.trainer.tensor_files import model_tensors, write_model
from rlft.trainer.world import World

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageSchedule(Schedule):
    """TRL's trainers keep a short last batch."""

    args: Any
    step_rows: int

    def __post_init__(self) -> None:
        pass

    @property
    def steps_per_epoch(self) -> float:
        return math.ceil(self.prompt_count / self.step_rows)


@dataclass(eq=False)
class StageRun(TrainerCallback):
    """The trainer's own logs and checkpoints are off. Its checkpoints would hold pickles, and are not written aside."""

    args: StageArguments
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype  # of the model as it was loaded
    reporter: Reporter
    world: World
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)  # by step
    _step_began: float = 0.0

    def path(self, step: int) -> Path:
        return self.reporter.folder / f"checkpoint-{step}"

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = perf_counter()

    def on_step_end(self, config: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True  # the reporter averages over steps
        control.should_evaluate = config.eval_on_start and self.reporter.schedule.evaluates(state.global_step)

    def on_log(self, config: Any, state: Any, control: Any, logs: dict[str, float], model: nn.Module, **_: Any) -> None:
        step = state.global_step
        metrics = {name: value for name, value in logs.items() if not name.endswith(("epoch", "num_tokens", "second"))}
        if "eval_loss" in metrics:
            self.evaluations[step] = metrics
            self.reporter.log(step, metrics)
            logger.info("step %d  held-out loss %.4g", step, metrics["eval_loss"])
        elif "loss" in metrics:
            # In float16 the trainer skips a step that overflows. Otherwise it has just spoiled the weights.
            if not math.isfinite(metrics["loss" if config.fp16 else "grad_norm"]):
                raise RunError(f"The gradient of step {step} is not finite. Lower --learning_rate.")
            self.reporter.note(metrics | {"step_time": perf_counter() - self._step_began})
            self.reporter.finish_step(step)
        else:
            return
        if self.reporter.schedule.saves(step) and not (control.should_evaluate and "loss" in metrics):
            self.world.on_main(lambda: self._save(step, model))

    def _save(self, step: int, model: nn.Module) -> None:
        path = self.path(step)
        losses = {at: metrics["eval_loss"] for at, metrics in self.evaluations.items()}
        try:
            with run_folder.published(path, run_folder.draft_of(path)) as draft:
                self._write_weights(draft, model)
                self.tokenizer.save_pretrained(draft)
                run_folder.write_args(draft, self.args)
            scores = {at: -loss for at, loss in losses.items() if math.isfinite(loss)}
            run_folder.tidy(path.parent, scores, self.args.checkpoint.save_total_limit)
        except Exception as error:  # each library reports a full disk in its own way
            raise RunError(f"Cannot save {path}: {error}. The earlier checkpoints are unharmed.") from error

    def _write_weights(self, folder: Path, model: nn.Module) -> None:
        trained = [each for name, each in model.named_parameters() if each.requires_grad and "lora_" not in name]
        with _rounded(trained, self.dtype):
            if self.args.method == "rm":  # merged, so that it loads as any sequence classifier does
                write_model(folder, causal_lm(model), policy_weights(model))
            else:
                write_model(folder, model, model_tensors(model))


@contextmanager
def _rounded(parameters: Sequence[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    exact = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data = parameter.data.to(dtype)
        yield
    finally:
        for parameter, values in zip(parameters, exact, strict=True):
            parameter.data = values

"""Lets one of TRL's trainers take the steps of a `Run`. The trainer's own schedule, logs and checkpoints are off."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from rlft.errors import CollectiveError, RunError
from rlft.model.attention import SDPA_KERNELS
from rlft.model.sharding import reshard
from rlft.model.transformers_private import resume_without_weights
from rlft.model.weights import whole
from rlft.run.checkpoint import Checkpoints
from rlft.run.outcome import Evaluation
from rlft.run.run import Run
from rlft.runtime.mesh import Mesh


class _Finished(Exception):
    """The trainer would take a step even when none is left."""


@dataclass(eq=False)
class TRLAdapter(TrainerCallback):
    trainer: Any
    mesh: Mesh
    checkpoints: Callable[[], Checkpoints]  # called once the trainer has prepared its optimizer
    stack: ExitStack = field(default_factory=ExitStack)

    def train(self, steps_done: int) -> Run:
        self.trainer.add_callback(self)
        self._groups = [list(group["params"]) for group in self.trainer.create_optimizer().param_groups]
        with self.stack, sdpa_kernel(SDPA_KERNELS):
            if not self._fits_in_memory(steps_done):
                raise (RunError if self.mesh.size == 1 else CollectiveError)(
                    "Out of GPU memory. Lower --per_device_train_batch_size, and raise --gradient_accumulation_steps "
                    "by as much to resume. Or lower --max_length."
                )
        return self.run

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        # accelerate finds the optimizer's weights again by their addresses, which empty shards share.
        for group, parameters in zip(self.trainer.optimizer.param_groups, self._groups, strict=True):
            group["params"] = parameters
        self.run = Run(self.checkpoints())
        self.stack.enter_context(self.run.reporter)
        self.stack.enter_context(self.run.saved_on_stop())
        self._go_on()

    def on_step_begin(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        rate = self.run.start_step()
        for group in optimizer.param_groups:
            group["lr"] = rate

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.mesh.heed_signals()

    on_prediction_step = on_substep_end

    def on_pre_optimizer_step(self, config: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """AdamW leaves a weight without a gradient as it is. In float16 the trainer skips such a step itself."""
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if not (config.fp16 or whole(nn.utils.get_total_norm(gradients)).isfinite()):
            model.zero_grad()

    def on_step_end(self, _config: Any, _state: Any, control: Any, **_: Any) -> None:
        control.should_log = True  # the run averages over steps

    def on_log(self, config: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self._logged = {name: value for name, value in logs.items() if not name.endswith(("epoch", "tokens", "second"))}
        if "loss" in logs:
            self.run.health.allows_step(logs["loss" if config.fp16 else "grad_norm"])
            self.run.finish_step(self._logged)
            self._go_on()

    def _go_on(self) -> None:
        if not self.run.goes_on(self._evaluate if self.trainer.eval_dataset else None):
            raise _Finished

    def _evaluate(self) -> Evaluation:
        self.trainer.evaluate()  # which returns only some of what it logs
        return Evaluation(self.run.step, {name.removeprefix("eval_"): value for name, value in self._logged.items()})

    def _fits_in_memory(self, steps_done: int) -> bool:
        """Returns instead of raising, because the error holds the step's activations and saving needs room."""
        # The run restores all else: the trainer only has to find its place in the data.
        state = TrainerState(global_step=steps_done, train_batch_size=self.trainer.args.train_batch_size)
        state.compute_steps(self.trainer.args, self.trainer.args.max_steps)
        resume_without_weights(self.trainer)
        try:
            with self.mesh.entered(_saved_aside(state) if steps_done else nullcontext()) as folder, suppress(_Finished):
                self.trainer.train(resume_from_checkpoint=folder)
        except torch.OutOfMemoryError:
            reshard(self.trainer.model)
            self.trainer.model.zero_grad()
            return False
        return True


@contextmanager
def _saved_aside(state: TrainerState) -> Iterator[str]:
    with ExitStack() as stack:
        try:
            state.save_to_json(str(Path(folder := stack.enter_context(TemporaryDirectory()), TRAINER_STATE_NAME)))
        except OSError as error:
            raise RunError(f"Cannot write a temporary file ({error}). Set TMPDIR.") from None
        yield folder

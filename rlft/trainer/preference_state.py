"""The run's checkpoints for one of TRL's trainers, whose own would hold pickles and are not written aside."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlft.backends.transformers.optimizer import MOMENTS
from rlft.backends.transformers.state import ModelState
from rlft.model.lora import causal_lm
from rlft.model.overrides import Override, overridden
from rlft.model.sharding import local, reshard
from rlft.model.tensor_files import Named, write_model
from rlft.model.torch_private import with_parameters
from rlft.model.weights import policy_weights


class TRLOptimizer:
    """The state of the trainer's AdamW, whose weights are in float32 and so their own masters."""

    def __init__(self, trainer: Any) -> None:
        self.adamw, self.scaler = trainer.optimizer, trainer.accelerator.scaler
        self.parameters = [parameter for group in self.adamw.param_groups for parameter in group["params"]]
        for parameter in self.parameters:  # AdamW would leave out a weight that has had no gradient yet
            moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
            self.adamw.state[parameter] = {"step": torch.zeros((), device=parameter.device)} | moments

    def state(self) -> dict[str, Any]:
        steps = torch.stack([self.adamw.state[parameter]["step"] for parameter in self.parameters])
        return {"steps": steps.tolist(), "scaler": self.scaler and self.scaler.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        for parameter, steps in zip(self.parameters, state["steps"], strict=True):
            self.adamw.state[parameter]["step"].fill_(steps)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def tensors(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for parameter in self.parameters:
            yield "master", parameter, local(parameter)
            yield from ((name, parameter, local(self.adamw.state[parameter][name])) for name in MOMENTS)

    def copy_masters_to_model(self) -> None:
        """They are one and the same."""


@dataclass(kw_only=True)
class TRLState(ModelState):
    dtype: torch.dtype  # of the model as it was loaded

    def model_tensors(self) -> Named:
        """A reward model is merged, so that it loads as any sequence classifier does."""
        reshard(self.model)  # an evaluation leaves some weights gathered
        with overridden(_rounded(self.model, self.dtype)):
            yield from super().model_tensors() if causal_lm(self.model).can_generate() else policy_weights(self.model)

    def state_tensors(self) -> Named:
        reshard(self.model)
        return super().state_tensors()

    def write_model(self, folder: Path, tensors: Named) -> None:
        model = self.model if causal_lm(self.model).can_generate() else causal_lm(self.model)
        write_model(folder, model, tensors, self.tokenizer, self.dtype)
        self.tokenizer.save_pretrained(folder)


def _rounded(model: nn.Module, dtype: torch.dtype) -> Iterator[Override]:
    """Copies stand in for the trained weights. Changing a weight's own dtype would cut it off from DDP's hooks."""
    trained = (weight for name, weight in model.named_parameters() if weight.requires_grad and "lora_" not in name)
    copies: dict = {weight: nn.Parameter(weight.detach().to(dtype)) for weight in trained}
    return (with_parameters(module, copies) for module in model.modules())

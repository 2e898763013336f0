"""A transformers model and its optimizer, as engines and checkpoints see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from rlft.backends.transformers.reference import Reference
from rlft.model.lora import breaks_tie, causal_lm
from rlft.model.origin import origin_of
from rlft.model.sharding import local, sharded_like
from rlft.model.tensor_files import Named, TensorReader, model_tensors, write_model
from rlft.model.weights import adapter_weights, linear_adapter_rank, policy_weights, whole


class Restorable(Protocol):
    """The part of `Optimizer` that this file needs."""

    def state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...
    def tensors(self) -> Iterator[tuple[str, Tensor, Tensor]]: ...
    def copy_masters_to_model(self) -> None: ...


class ModelWeights:
    def __init__(self, model: Any, optimizer: Restorable | None = None) -> None:
        self.module, self.config, self.dtype, self.count = model, model.config, model.dtype, model.num_parameters()
        self.adapter_rank, self.breaks_tie, self.optimizer = linear_adapter_rank(model), breaks_tie(model), optimizer
        self.tensors, self.adapter = partial(policy_weights, model), partial(adapter_weights, model)

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        state = self.optimizer.tensors() if self.optimizer else ()
        return list(self.module.parameters()), [values for *_, values in state]


@dataclass
class ModelState:
    model: nn.Module
    tokenizer: Any
    optimizer: Restorable
    reference: Reference | None = None
    teacher: nn.Module | None = None

    def sources(self) -> list[tuple[str, str]]:
        models = self.model, self.reference.model if self.reference else None, self.teacher
        return [source for model in models if model is not None for source in origin_of(model).sources]

    def counters(self) -> dict[str, Any]:
        return self.optimizer.state()

    def model_tensors(self) -> Named:
        return model_tensors(self.model)

    def write_model(self, folder: Path, tensors: Named) -> None:
        write_model(folder, self.model, tensors, self.tokenizer)
        self.tokenizer.save_pretrained(folder)

    def state_tensors(self) -> Named:
        return ((name, whole(sharded_like(parameter, values))) for name, parameter, values in self._slots())

    def load(self, counters: dict[str, Any], reader: TensorReader) -> None:
        self.optimizer.load_state(counters)
        for name, parameter, values in self._slots():
            reader.read_into(values, name, parameter)
        self.optimizer.copy_masters_to_model()

    def _slots(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each state tensor's name, the weight that it is sharded like, and this rank's values."""
        names = {parameter: name for name, parameter in causal_lm(self.model).named_parameters()}
        for kind, parameter, values in self.optimizer.tensors():
            yield f"{kind}/{names[parameter]}", parameter, values
        for own, parameter in self.reference.followers if self.reference else ():  # a fixed one is simply loaded again
            yield f"reference/{names[parameter]}", parameter, local(own)

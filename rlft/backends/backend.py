"""The contract between the trainer and whatever holds the models: samples in, log-probs or gradients out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from rlft.data.sample import Sample
from rlft.engines.engine import Weights
from rlft.loss import LossOutput, States
from rlft.run.checkpoint import Saveable
from rlft.runtime.mesh import Mesh

Role = Literal["policy", "reference", "teacher"]


class MicroBatch(NamedTuple):
    """What a loss gets: some samples, and the last hidden states and the targets of their scored tokens."""

    samples: list[Sample]
    states: States
    targets: Tensor
    teacher: States | None


class Loss(NamedTuple):
    """A sum over tokens whose weights hold the whole normaliser, so that no split changes its gradient."""

    of: Callable[[MicroBatch], LossOutput]
    reads_teacher: bool = False


@dataclass
class Outputs:
    """Log-probs and entropies reach only their sample's holder. The rest is the same on all ranks."""

    logprobs: list[np.ndarray]
    entropies: list[np.ndarray]
    metrics: dict[str, float]  # the loss, and means over the tokens
    grad_norm: float = 0.0


class Backend(Protocol):
    """Holds the policy, its optimizer and any reference or teacher. All ranks make each call with the same samples."""

    mesh: Mesh
    weights: Weights
    state: Saveable
    softcap: float | None  # of the policy's logits

    def forward(self, samples: Sequence[Sample], loss: Loss, role: Role = "policy") -> Outputs: ...

    def forward_backward(self, samples: Sequence[Sample], loss: Loss, meanwhile: Callable[[], None]) -> Outputs:
        """Compute the step's gradient. The host does `meanwhile` while the GPU ends its work."""

    def step(self, learning_rate: float, grad_norm: float) -> None: ...

    def move_reference(self, share: float) -> None:
        """Toward the policy."""

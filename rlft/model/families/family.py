"""What a family can say about itself, and the operations in which it writes its decoder layer."""

from typing import Any, Protocol

from torch import Tensor


class Ops(Protocol):
    """The update and the sampler each have their own kernels for these, so a family writes its layer once."""

    def add_and_norm(self, norm: Any, residual: Tensor, update: Any) -> tuple[Tensor, Tensor]:
        """The residual plus the update, if there is one, and the RMS norm of that."""

    def attend(self, attention: Any, normed: Tensor, window: int | None, context: Any) -> Tensor:
        """All of an attention layer before its output product. `context` holds the positions and any cache."""

    def linear(self, layer: Any, inputs: Tensor, scale: float) -> Tensor: ...

    def mlp(self, mlp: Any, inputs: Tensor, scale: float) -> Tensor: ...


class Family:
    """This one serves any model, on its own forward. The tests prove each subclass exact for what it claims."""

    model_types: tuple[str, ...] = ()
    packs = False  # it mixes tokens only by plain or windowed attention, so samples can be packed and share a prefix
    fuses = False  # its norms, gated MLPs and rotary embedding have fused kernels
    has_layer = False  # it writes `layer`, so the update and the sampler fuse whole layers
    embedding_scale = residual_scale = logit_scale = 1.0

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def activation(self) -> str:
        return self.config.hidden_act

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        """An RMS norm's epsilon, and what it adds to its weight."""
        return norm.variance_epsilon, 0.0

    def layer(self, ops: Ops, layer: Any, residual: Tensor, update: Any, context: Any) -> tuple[Tensor, Tensor]:
        """One decoder layer. The residual comes and goes with an update that has yet to be added to it."""
        raise NotImplementedError

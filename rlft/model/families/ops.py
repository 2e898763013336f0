"""The terms in which a family writes its decoder layer. The update and the sampler each have their own kernels."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

Update = Any  # a layer's result in the form that suits the `Ops`. A tensor shaped like the residual is always one.


@dataclass(frozen=True)
class Attention:
    """A layer that attends. Its cache is full, or a `window`, or that of its `source`.

    It holds modules and no weights, because FSDP2 swaps those.
    """

    index: int  # of its layer
    q_proj: Any
    k_proj: Any  # None if it has a `source`
    v_proj: Any  # None then too, or if the values are the keys' product before its norm
    heads: int
    kv_heads: int
    size: int  # of a head
    scale: float
    rotated: int  # so many of a head's first values rotate, the first half of them paired with the second
    rotary: str | None = None  # the kind to ask of `Family.rotary`
    window: int | None = None  # how many keys a query sees, its own included
    source: int | None = None  # the earlier layer whose keys and values it reads, in place of its own
    q_norm: Any = None  # these three norm each head, before it rotates
    k_norm: Any = None
    v_norm: Any = None
    gated: bool = False  # q_proj gives each head's query and then its gate, whose sigmoid scales the head's output
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    sink_owner: Any = None  # its `sinks` [heads] are one more score in each softmax, which has no value


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet (arXiv 2412.06464). Its cache is recurrent: a state, and its convolution's last inputs.

    in_proj_qkv, a causal depthwise conv1d and SiLU give all queries, all keys and all values. Queries and keys are
    divided by sqrt(their sum of squares + 1e-6), and queries also by sqrt(key_size). Adjacent value heads share them.
    Each value head has a state S [key_size, value_size], and for each token:

        S *= exp(-exp(A_log) * softplus(in_proj_a(x) + dt_bias))
        S += outer(key, sigmoid(in_proj_b(x)) * (value - key @ S))
        output = rms_norm(query @ S, epsilon) * norm.weight * silu(in_proj_z(x))
    """

    index: int  # of its layer
    module: Any  # has the parts named above
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's width
    epsilon: float


class Ops(Protocol):
    """Tensors are [..., tokens, width]. The residual may be more precise than the weights."""

    def add_and_norm(self, norm: Any, residual: Tensor, update: Update | None) -> tuple[Tensor, Tensor]:
        """The residual plus the update, if there is one, and the RMS norm of that."""

    def norm(self, norm: Any, update: Update) -> Tensor: ...

    def total(self, update: Update) -> Tensor: ...

    def attend(self, attention: Attention, normed: Tensor, context: Any) -> Tensor:
        """All of the layer before its output product. `context` holds the positions and any cache."""

    def recur(self, net: DeltaNet, normed: Tensor, context: Any) -> Tensor:
        """Likewise."""

    def linear(self, layer: Any, inputs: Tensor, scale: float = 1.0) -> Update: ...

    def mlp(self, mlp: Any, inputs: Tensor, scale: float = 1.0) -> Update:
        """down_proj(activation(gate_proj(inputs)) * up_proj(inputs)), with the family's activation."""

    def experts(self, experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """What transformers' module gives for inputs [tokens, width], and the others [tokens, experts per token]."""

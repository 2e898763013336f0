"""What a family can say about itself."""

from typing import Any

from torch import Tensor

from rlft.model.families.ops import Attention, DeltaNet, Ops, Update


class Family:
    """This one serves any model, on its own forward. The tests prove each subclass exact for what it claims."""

    model_types: tuple[str, ...] = ()  # with those of the multimodal models that hold it
    packs = (
        False  # samples can be packed and share a prefix: it writes `layer`, or only has plain or windowed attention
    )
    fuses = False  # its norms and gated MLPs have fused kernels
    has_layer = False  # it writes `mixer` and `layer`, so the update and the sampler run its layers with their `Ops`
    rotates_like_llama = True  # in its stock attention, where Liger's RoPE can then stand in
    unadapted: tuple[str, ...] = ()  # the linear layers that LoRA leaves out by default
    embedding_scale = residual_scale = logit_scale = 1.0  # the first comes on top of what `embed_tokens` gives
    logit_softcap: float | None = None

    def __init__(self, config: Any) -> None:
        self.config = config.get_text_config()

    @property
    def activation(self) -> str:
        return self.config.hidden_act

    @property
    def extra_activations(self) -> int:
        """About how many more values a layer keeps for each token's backward pass than one of Llama's does."""
        return 0

    def norm_constants(self, norm: Any) -> tuple[float, float]:
        """An RMS norm's epsilon, and what it adds to its weight. A norm without a weight has a gain of 1."""
        return norm.variance_epsilon, 0.0

    def rotary(self, decoder: Any, positions: Tensor, kind: str | None) -> tuple[Tensor, Tensor]:
        """fp32 cosines and sines [1, tokens, width] of positions [1, tokens]. A layer reads the first `rotated // 2`.

        `decoder` is the model's `get_decoder()`, which has `embed_tokens`, `layers` and `norm`.
        """
        return decoder.rotary_emb(positions.float(), positions, *filter(None, [kind]))

    def layer_inputs(self, decoder: Any, token_ids: Tensor, embeddings: Tensor) -> list[tuple[Tensor, ...]]:
        """The `inputs` of each layer."""
        return [()] * len(decoder.layers)

    def mixer(self, layer: Any) -> Attention | DeltaNet:
        """How a layer mixes tokens, and so what it caches."""
        raise NotImplementedError

    def layer(
        self, ops: Ops, layer: Any, residual: Tensor, update: Update | None, context: Any, *inputs: Tensor
    ) -> tuple[Tensor, Update]:
        """One decoder layer. The residual comes and goes with an update that has yet to be added to it."""
        raise NotImplementedError

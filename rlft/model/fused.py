"""Forwards for a model's layers that give the same results with fewer trips through memory."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlft.hardware import gpu_generation
from rlft.model.attention import attend
from rlft.model.experts import mix_experts
from rlft.model.families import Attention, Family, Ops
from rlft.model.kernels import SumOf
from rlft.model.kernels.gate import POLYNOMIALS
from rlft.model.kernels.norm import add_and_norm
from rlft.model.layers import decoder_layers
from rlft.model.linear import Maker, project
from rlft.model.mlp import gated_mlp
from rlft.model.overrides import Override
from rlft.model.packing import Segments

logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)  # it lists back ends for other chips


class FusedLayers:
    """The update's `Ops`, for a family that `fuses`. `makers` has the linear layers that can be computed by hand."""

    def __init__(self, model: PreTrainedModel, family: Family, makers: dict[nn.Module, Maker], sum_of: SumOf) -> None:
        from liger_kernel.transformers.rope import liger_rotary_pos_emb

        self.model, self.makers, self.sum_of, self.rotate = model, makers, sum_of, liger_rotary_pos_emb
        self.family, self.activation = family, family.activation
        self.mlps = {
            mlp: self._makers_of(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
            for mlp in model.modules()
            if type(mlp).__name__.endswith("MLP") and self.activation in POLYNOMIALS
        }

    @property
    def has_lean_mlps(self) -> bool:
        return bool(self.mlps) and all(self.mlps.values())

    def overrides(self, packed: bool, device: torch.device) -> Iterator[Override]:
        from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction as JoinedSwiGLU
        from liger_kernel.transformers.functional import liger_geglu, liger_swiglu

        yield sys.modules[type(self.model).__module__], "apply_rotary_pos_emb", self.rotate
        for mlp, makers in self.mlps.items():
            by_parts = partial(_mlp_by_parts, mlp, liger_swiglu if self.activation == "silu" else liger_geglu)
            yield mlp, "forward", partial(gated_mlp, makers, self.activation) if makers else by_parts
        for module in self.model.modules():
            if type(module).__name__.endswith("RMSNorm"):
                yield module, "forward", partial(self.norm, module)
            elif self._can_mix(module, device):
                yield module, "forward", partial(mix_experts, module, JoinedSwiGLU.apply)
        if packed and self.family.has_layer:
            for layer in decoder_layers(self.model):
                attention: Any = layer.self_attn
                if self._makers_of(attention.q_proj, attention.k_proj, attention.v_proj):
                    yield layer, "forward", partial(self._layer, layer)

    def _makers_of(self, *layers: Any) -> list[Maker]:
        """All or none."""
        return [self.makers[layer] for layer in layers] if self.makers.keys() >= set(layers) else []

    def _can_mix(self, module: nn.Module, device: torch.device) -> bool:
        """Quantised experts are of another class, and GPUs before Ampere have no grouped product."""
        kind, config = type(module), self.model.config
        stock = kind.__name__.endswith("Experts") and kind.__module__ == type(self.model).__module__
        can_group = device.type != "cuda" or gpu_generation(device) >= 8
        return stock and can_group and self.activation == "silu" and config._experts_implementation == "grouped_mm"

    def add_and_norm(self, norm: Any, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_and_norm(residual, update, norm.weight, *self.family.norm_constants(norm), self.sum_of)

    def _layer(self, layer: Any, hidden: Tensor, *, position_embeddings: Any, segments: Segments, **_: Any) -> Tensor:
        """`hidden` is [1, tokens, width]."""
        hidden, update = self.family.layer(cast(Ops, self), layer, hidden, None, (position_embeddings, segments))
        return hidden + update

    def norm(self, norm: Any, update: Tensor) -> Tensor:
        return self.add_and_norm(norm, update, None)[1]

    def total(self, update: Tensor) -> Tensor:
        return update

    def attend(self, attention: Attention, normed: Tensor, context: Any) -> Tensor:
        (rotary, segments), qkv = context, self._makers_of(attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (states.unflatten(-1, (-1, attention.size)) for states in project(qkv, normed))
        if attention.q_norm:
            query, key = attention.q_norm(query), attention.k_norm(key)
        query, key = self.rotate(query.transpose(1, 2), key.transpose(1, 2), *rotary)
        query, key, value = (each.squeeze(0) for each in (query.transpose(1, 2), key.transpose(1, 2), value))
        return attend(query, key, value, segments, attention.scale, attention.window).flatten(1)[None]

    def linear(self, layer: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return layer(inputs) if scale == 1 else layer(inputs) * scale

    mlp = linear  # its forward is overridden already

    def experts(self, experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return experts(inputs, chosen, weights)


def _mlp_by_parts(mlp: Any, gate: Callable[[Tensor, Tensor], Tensor], hidden: Tensor) -> Tensor:
    return mlp.down_proj(gate(mlp.gate_proj(hidden), mlp.up_proj(hidden)))

"""Forwards for a model's layers that give the same results with fewer trips through memory."""

import logging
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlft.hardware import gpu_generation
from rlft.model.attention import attend
from rlft.model.delta_net import recur
from rlft.model.experts import mix_experts
from rlft.model.families import Attention, DeltaNet, Family
from rlft.model.kernels import SumOf
from rlft.model.kernels.expert_gate import CLAMPED
from rlft.model.kernels.gate import POLYNOMIALS, gated
from rlft.model.kernels.norm import add_and_norm
from rlft.model.kernels.rotary import rotate
from rlft.model.linear import Maker, project
from rlft.model.mlp import gated_mlp
from rlft.model.overrides import Override
from rlft.model.packing import ScoreRule, Segments

logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)  # it lists back ends for other chips


class _LayerContext(NamedTuple):
    rotary: tuple[Tensor, Tensor]
    segments: Segments
    shared: MutableMapping[int, tuple[Tensor, Tensor]]  # the keys and values that later layers read, by their layer


class FusedLayers:
    """The update's `Ops`, for a family that `fuses`. `makers` has the linear layers that can be computed by hand."""

    def __init__(self, model: PreTrainedModel, family: Family, makers: dict[nn.Module, Maker], sum_of: SumOf) -> None:
        self.decoder, self.makers, self.sum_of = model.get_decoder(), makers, sum_of
        self.family, self.activation = family, family.activation
        self.mlps = {
            mlp: self._makers_of(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
            for mlp in self.decoder.modules()
            if type(mlp).__name__.endswith("MLP") and self.activation in POLYNOMIALS
        }
        mixers = map(family.mixer, self.decoder.layers if family.has_layer else ())
        self.sources = {mixer.source for mixer in mixers if isinstance(mixer, Attention)}

    @property
    def has_lean_mlps(self) -> bool:
        return bool(self.mlps) and all(self.mlps.values())

    def overrides(self, packed: bool, device: torch.device) -> Iterator[Override]:
        for mlp, makers in self.mlps.items():
            yield (
                mlp,
                "forward",
                partial(gated_mlp, makers, self.activation) if makers else partial(self._by_parts, mlp),
            )
        for module in self.decoder.modules():
            if type(module).__name__.endswith("RMSNorm"):
                yield module, "forward", partial(self.norm, module)
            elif self._can_mix(module, device):
                yield module, "forward", partial(mix_experts, module, self.activation)
        if packed and self.family.has_layer:
            for layer in self.decoder.layers:
                yield layer, "forward", partial(self._layer, layer)
        elif self.family.rotates_like_llama:
            from liger_kernel.transformers.rope import liger_rotary_pos_emb

            yield sys.modules[type(self.decoder).__module__], "apply_rotary_pos_emb", liger_rotary_pos_emb

    def _makers_of(self, *layers: Any) -> list[Maker]:
        """All or none."""
        return [self.makers[layer] for layer in layers] if self.makers.keys() >= set(layers) else []

    def _project(self, inputs: Tensor, *layers: Any) -> Sequence[Tensor]:
        makers = self._makers_of(*layers)
        return project(makers, inputs) if makers else [layer(inputs) for layer in layers]

    def _by_parts(self, mlp: Any, hidden: Tensor) -> Tensor:
        return mlp.down_proj(gated(mlp.gate_proj(hidden), mlp.up_proj(hidden), self.activation))

    def _can_mix(self, module: nn.Module, device: torch.device) -> bool:
        """Quantised experts are of another class, and GPUs before Ampere have no grouped product."""
        kind, is_grouped = type(module), self.family.config._experts_implementation == "grouped_mm"
        stock = kind.__name__.endswith("Experts") and kind.__module__ == type(self.decoder).__module__
        can_group = device.type != "cuda" or gpu_generation(device) >= 8
        return stock and can_group and is_grouped and self.activation in (*POLYNOMIALS, CLAMPED)

    def _layer(self, layer: Any, hidden: Tensor, *inputs: Tensor, **given: Any) -> Tensor:
        """Called as the stock layer is. `hidden` is [1, tokens, width]."""
        context = _LayerContext(given["position_embeddings"], given["segments"], given.get("shared_kv_states", {}))
        hidden, update = self.family.layer(self, layer, hidden, None, context, *inputs)
        return hidden + update

    def add_and_norm(self, norm: Any, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        weight: Any = getattr(norm, "weight", None)
        return add_and_norm(residual, update, weight, *self.family.norm_constants(norm), self.sum_of)

    def norm(self, norm: Any, update: Tensor) -> Tensor:
        return self.add_and_norm(norm, update, None)[1]

    def total(self, update: Tensor) -> Tensor:
        return update

    def attend(self, attention: Attention, normed: Tensor, context: _LayerContext) -> Tensor:
        def heads(states: Tensor, norm: Any, rotates: bool = True) -> Tensor:
            states = states.reshape(*normed.shape[:2], -1, attention.size)
            states = self.norm(norm, states) if norm else states
            return (rotate(states, *context.rotary, attention.rotated) if rotates else states).squeeze(0)

        query, *own = self._project(normed, *filter(None, (attention.q_proj, attention.k_proj, attention.v_proj)))
        if attention.gated:
            query, gate = query.unflatten(-1, (-1, 2, attention.size)).unbind(-2)
        if attention.source is None:
            pair = heads(own[0], attention.k_norm), heads(own[-1], attention.v_norm, rotates=False)
        else:
            pair = context.shared[attention.source]
        if attention.index in self.sources:
            context.shared[attention.index] = pair
        sinks = attention.sink_owner and attention.sink_owner.sinks
        rule = ScoreRule(attention.scale, attention.window, attention.softcap, sinks)
        mixed = attend(heads(query, attention.q_norm), *pair, context.segments, rule)[None]
        return (mixed * gate.sigmoid() if attention.gated else mixed).flatten(2)

    def recur(self, net: DeltaNet, normed: Tensor, context: _LayerContext) -> Tensor:
        own = net.module
        qkv, z, a, b = self._project(normed, own.in_proj_qkv, own.in_proj_z, own.in_proj_a, own.in_proj_b)
        read = recur(net, qkv, a, b, context.segments)
        return gated(z, add_and_norm(read, None, own.norm.weight, net.epsilon, 0.0, self.sum_of)[1].flatten(2), "silu")

    def linear(self, layer: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return layer(inputs) if scale == 1 else layer(inputs) * scale

    mlp = linear  # its forward is overridden already

    def experts(self, experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return experts(inputs, chosen, weights)

"""A family's layers on the sampler's kernels, with the model's own weights."""

from typing import Any

import torch
import triton
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from rlft.engines.embedded.forward import Forward
from rlft.engines.embedded.fused import delta_net
from rlft.engines.embedded.fused.attention import attend
from rlft.engines.embedded.fused.linear import ACTIVATIONS, Linear, gated, write_logits
from rlft.engines.embedded.fused.norm import add_and_norm
from rlft.engines.embedded.fused.rotary import rotate_and_store
from rlft.engines.embedded.fused.sampler import sample
from rlft.engines.embedded.paged.attention import Scoring
from rlft.engines.embedded.paged.batch import PagedBatch
from rlft.engines.embedded.paged.pool import AttentionPool, Heads, PagePool, StatePool
from rlft.engines.embedded.paged.primitives import Primitives
from rlft.model.families import Attention, DeltaNet, family_of
from rlft.model.memory import free_bytes

KERNELS = Primitives(attend, sample, page_tokens=64, are_kernels=True)


def is_supported(forward: Forward) -> bool:
    model, family = forward.model, family_of(forward.model)
    if not family.has_layer or forward.sharded:
        return False
    layers = model.get_decoder().layers
    return (
        type(model.get_output_embeddings()) is nn.Linear
        and not any(isinstance(module, AuxiliaryTrainingWrapper) for module in model.modules())
        and (family.activation in ACTIVATIONS or all(hasattr(layer.mlp, "router") for layer in layers))
        and not getattr(forward.config, "mlp_bias", False)
        and all(_has_kernels(family.mixer(layer)) for layer in layers)
    )


def _has_kernels(mixer: Attention | DeltaNet) -> bool:
    sizes = (mixer.size,) if isinstance(mixer, Attention) else (mixer.key_size, mixer.value_size)
    fits = isinstance(mixer, Attention) or mixer.taps == delta_net.TAPS
    return fits and all(size == triton.next_power_of_2(size) for size in sizes)


class FusedModel:
    """The sampler's `Ops`. An update is [parts, tokens, width], and the residual is fp32."""

    def __init__(self, forward: Forward) -> None:
        self.primitives = KERNELS
        self.forward, self.dtype, self.family = forward, forward.dtype, family_of(forward.model)
        self.decoder, self.head = forward.model.get_decoder(), forward.model.get_output_embeddings()
        self.vocab = self.head.out_features
        self._pools: dict[Any, PagePool] = {}
        self._places: list[tuple[Any, int]] = []  # each layer's pool, and its tensor there
        self._mixers = [self.family.mixer(layer) for layer in self.decoder.layers]
        for mixer in self._mixers:
            self._places.append(self._place(mixer))
        inputs = [_input_layers(mixer) for mixer in self._mixers]
        size = sum(weight.nbytes for layers in inputs for layer in layers for weight in layer.parameters())
        self.joins_weights = size <= free_bytes(forward.device) / 2
        self._inputs = [Linear(*layers, may_copy=self.joins_weights) for layers in inputs]
        self._rotations: dict[tuple[str | None, int], Tensor] = {}
        self.pools = list(self._pools.values())

    def prepare(self, length: int) -> None:
        positions = torch.arange(min(length, self.forward.rope_reach or length), device=self.forward.device)[None]
        for kind, rotated in {(each.rotary, each.rotated) for each in self._mixers if isinstance(each, Attention)}:
            halves = [each[0, :, : rotated // 2] for each in self.family.rotary(self.decoder, positions, kind)]
            self._rotations[kind, rotated] = torch.cat(halves, 1)

    def __call__(self, batch: PagedBatch, logits: Tensor | None = None) -> None:
        family, decoder = self.family, self.decoder
        embeddings = decoder.embed_tokens(batch.tokens)
        inputs = family.layer_inputs(decoder, batch.tokens, embeddings)
        residual, update = embeddings.float() * family.embedding_scale, None
        for layer, own in zip(decoder.layers, inputs, strict=True):
            residual, update = family.layer(self, layer, residual, update, batch, *own)
        if logits is not None:
            _, normed = self.add_and_norm(decoder.norm, residual, update)
            write_logits(normed, self.head, family.logit_scale, family.logit_softcap, logits)

    def add_and_norm(self, norm: Any, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        return residual, self.norm(norm, residual) if update is None else self.norm(norm, update, residual)

    def norm(self, norm: Any, update: Tensor, residual: Tensor | None = None) -> Tensor:
        parts = update.reshape(-1, *update.shape[-2:])
        return add_and_norm(residual, parts, norm.weight, self.family.norm_constants(norm), self.dtype)

    def total(self, update: Tensor) -> Tensor:
        return update.sum(0)

    def attend(self, attention: Attention, normed: Tensor, context: PagedBatch) -> Tensor:
        place, qkv = self._places[attention.index], self._inputs[attention.index](normed)
        constants = self.family.norm_constants(attention.q_norm) if attention.q_norm else (0.0, 0.0)
        rotations = self._rotations[attention.rotary, attention.rotated]
        queries = rotate_and_store(qkv, attention, constants, rotations, *place, context)
        scoring = Scoring(attention.scale, attention.softcap, attention.sink_owner and attention.sink_owner.sinks)
        return attend(queries, *place, context, scoring).flatten(1)

    def recur(self, net: DeltaNet, normed: Tensor, context: PagedBatch) -> Tensor:
        return delta_net.recur(self._inputs[net.index](normed), net, *self._places[net.index], context, self.dtype)

    def linear(self, layer: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return Linear(layer)(inputs.contiguous(), scale)

    def mlp(self, mlp: Any, inputs: Tensor, scale: float = 1.0) -> Tensor:
        inner = gated(inputs, Linear(mlp.gate_proj), Linear(mlp.up_proj), self.family.activation)
        return self.linear(mlp.down_proj, inner, scale)

    def experts(self, experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return experts(inputs, chosen, weights)

    def _place(self, mixer: Attention | DeltaNet) -> tuple[Any, int]:
        device = self.forward.device
        pool: Any
        if isinstance(mixer, DeltaNet):
            pool = self._pools.setdefault(None, StatePool(device))
            return pool, delta_net.add_states(pool, mixer)
        if mixer.source is not None:
            return self._places[mixer.source]
        heads = Heads(mixer.heads, mixer.kv_heads, mixer.size, self.dtype)
        new = AttentionPool(heads, mixer.window, KERNELS.page_tokens, device)
        pool = self._pools.setdefault((heads, mixer.window), new)
        return pool, pool.add_layer()


def _input_layers(mixer: Attention | DeltaNet) -> list[nn.Module]:
    if isinstance(mixer, DeltaNet):
        return [getattr(mixer.module, f"in_proj_{name}") for name in ("qkv", "z", "b", "a")]
    return [mixer.q_proj] if mixer.source is not None else [mixer.q_proj, mixer.k_proj, mixer.v_proj or mixer.k_proj]

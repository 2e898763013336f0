"""A language model as the trainer sees it: samples in, log-probs or gradients out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from rlft.arguments.optimization import PerformanceArguments
from rlft.data.sample import Prefix, Sample
from rlft.errors import UserError
from rlft.loss import Head, LossOutput, score_tokens
from rlft.model.attention import PACKED_ATTENTION, SDPA_KERNELS
from rlft.model.checkpointing import TILE_TOKENS, Checkpointing, checkpointed_layers, tiled_mlps
from rlft.model.delta_net import packed_delta_net
from rlft.model.families import DeltaNet, family_of
from rlft.model.head import find_output_layer
from rlft.model.layers import rope_switch
from rlft.model.linear import Maker, product_maker, project
from rlft.model.longrope import LongRope
from rlft.model.lora import TRAINED, causal_lm, lora_layers
from rlft.model.memory import ActivationCost
from rlft.model.overrides import Override, overridden
from rlft.model.packing import ModelInputs, pack, pad
from rlft.model.transformers_private import with_attention

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reader = Callable[[Tensor, Head, Tensor], T]  # hidden [N, H], head, targets [N]


class Policy:
    """Scores and trains `model` with one adapter, or none. A LoRA run's reference is a second Policy on its model."""

    def __init__(
        self, model: nn.Module, device: torch.device, performance: PerformanceArguments, adapter: str | None = TRAINED
    ) -> None:
        self.model, self.device, self.adapter = model, device, adapter
        self.lm = causal_lm(model)
        self._sums: Mapping[Tensor, Tensor] = {}
        # cuBLAS takes milliseconds to plan each of LoRA's thin products for a new length, so lengths should repeat.
        self.length_multiple = 256 if device.type == "cuda" and adapter and any(lora_layers(self.lm)) else 1
        self.rope_switch = rope_switch(self.lm.config)
        self._rope = LongRope(self.rope_switch) if self.rope_switch else None
        self.output_layer = find_output_layer(self.lm, device)
        self.dtype: torch.dtype = self.output_layer.linear.weight.dtype
        self.family = family_of(self.lm)
        self.choose_path(
            packed=performance.padding_free and self.family.packs,
            fused=performance.use_liger_kernel and device.type == "cuda" and self.family.fuses,
        )
        rounding = 2e-3 if self.dtype == torch.float32 else 0.25
        if (gap := self._gap_to_stock_forward()) >= rounding:  # some models magnify their roundings more than that
            rounding = max(rounding, 2 * self._effect_of_rounding())
        if gap < rounding:
            return
        if self.packed or self.fused:
            logger.warning("The fast path disagrees with this model's own forward, so rlft uses the plain one.")
            self.choose_path(packed=False, fused=False)
        # Rounding can flip an expert's choice. That may cost a model its fast path, but must not refuse it.
        if not self._gap_to_stock_forward() < 5 * rounding:
            raise UserError(f"{type(self.lm).__name__} gives scores that depend on later tokens or are not finite.")

    def choose_path(self, packed: bool, fused: bool) -> None:
        self.packed, self.fused = packed, fused
        active = [self.adapter] if self.adapter else []
        # peft's own switches also flip requires_grad.
        self._adapters: list[Override] = [(layer, "_active_adapter", active) for layer in lora_layers(self.lm)]
        layers = ((each, product_maker(each, self.adapter, self._sum_of)) for each in self.lm.modules())
        makers = {layer: maker for layer, maker in layers if maker}
        self._fast: list[Override] = [
            (layer, "forward", partial(_linear, maker))
            for layer, maker in makers.items()
            if any(parameter.requires_grad for parameter in layer.parameters())
        ]
        if self._rope:
            self._fast.extend(self._rope.overrides(self.lm))
        lean = False
        if packed:
            self._fast.extend(self._packed_mixers())
        if fused:
            from rlft.model.fused import FusedLayers  # Triton is only installed on Linux

            fused_layers = FusedLayers(self.lm, self.family, makers, self._sum_of)
            self._fast.extend(fused_layers.overrides(packed, self.device))
            lean = fused_layers.has_lean_mlps
        self.cost = ActivationCost.of(self.family, self.dtype, fused, lean)

    def _packed_mixers(self) -> Iterator[Override]:
        yield with_attention(self.lm.get_decoder(), PACKED_ATTENTION)
        for layer in self.lm.get_decoder().layers if self.family.has_layer else ():
            if isinstance(net := self.family.mixer(layer), DeltaNet):
                yield net.module, "forward", partial(packed_delta_net, net)

    def narrow_to(self, student: "Policy") -> None:
        """A larger model of a family often has more padding samples, which no token uses."""
        self.output_layer = replace(self.output_layer, vocabulary=student.output_layer.vocabulary)

    def read(self, samples: Sequence[Sample], reader: Reader[T]) -> T:
        """What `reader` makes of the unmasked completion tokens, without gradients."""
        with torch.no_grad(), self._overriding(tiled_mlps(self.lm) if max(map(len, samples)) > TILE_TOKENS else ()):
            return self._forward(samples, reader)

    def score(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy of every unmasked completion token, [N] each."""
        return self.read(samples, partial(score_tokens, temperature=temperature))

    def learn(
        self,
        samples: Sequence[Sample],
        loss: Reader[LossOutput],
        loss_scale: float = 1.0,
        checkpointing: Checkpointing = Checkpointing.OFF,
        sums: Mapping[Tensor, Tensor] | None = None,
    ) -> LossOutput:
        """Add the gradient of `loss_scale * loss` to each weight's `.grad`, or where that is faster, to `sums`."""
        outputs = []

        def read(*inputs: Any) -> tuple[Tensor]:
            outputs.append(loss(*inputs))
            return (outputs[0].loss,)

        # Recomputed layers run during the backward pass.
        with self._overriding(checkpointed_layers(self.lm, checkpointing)), overridden([(self, "_sums", sums or {})]):
            (self._forward(samples, read)[0] * loss_scale).backward()
        # Even a spent graph holds memory, such as a half-precision copy of the adapter.
        return outputs[0]._replace(loss=outputs[0].loss.detach())

    def _sum_of(self, weight: Tensor) -> Tensor | None:
        return self._sums.get(weight)

    @contextmanager
    def _overriding(self, wrappers: Iterable[Override]) -> Iterator[None]:
        """`wrappers` is lazy, so that it wraps the fast layers."""
        with overridden(chain(self._adapters, self._fast, wrappers)), sdpa_kernel(SDPA_KERNELS):
            yield

    def _lay_out(self, samples: Sequence[Sample]) -> ModelInputs:
        return (
            pack(samples, self.device, self.length_multiple, self.rope_switch)
            if self.packed
            else pad(samples, self.device)
        )

    def _forward(self, samples: Sequence[Sample], read: Reader[T]) -> T:
        """Run the model's own forward with `read` in place of its head.

        `read` runs inside that forward and gives its output, so FSDP's hooks on the model cover the head too.
        """
        batch = self._rope.lay_out(samples, self._lay_out) if self._rope else self._lay_out(samples)
        extra = {"position_ids": batch.position_ids, "segments": batch.segments} if self.packed else {}
        results = []

        def head(hidden: Tensor) -> Tensor:
            scored = hidden.flatten(0, 1).index_select(0, batch.scored)
            results.append(read(scored, self.output_layer.head(), batch.targets))
            return hidden.new_zeros(*hidden.shape[:2], 1)

        with (
            overridden([(self.output_layer.linear, "forward", head)]),
            self.lm.register_forward_hook(lambda *_: results.pop(), prepend=True),
        ):
            return self.lm(input_ids=batch.input_ids, use_cache=False, **extra)

    def _gap_to_stock_forward(self) -> float:
        """Score the trial samples together, and compare with each one's own logits."""
        return (self.score(self._trial_samples(), 1.0)[0] - self._stock_logprobs()).abs().mean().item()

    def _effect_of_rounding(self) -> float:
        """How far the stock forward moves from itself when the embeddings' last bits change."""
        before, factor = self._stock_logprobs(), 1 + torch.finfo(self.dtype).eps
        with self.lm.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings * factor):
            return (self._stock_logprobs() - before).abs().mean().item()

    def _trial_samples(self) -> list[Sample]:
        """They are uneven, and two of them share a prompt."""
        ids = torch.randint(self.output_layer.vocabulary, (48,), generator=torch.Generator().manual_seed(0)).tolist()
        cuts = [(ids[:9], ids[9:21]), (ids[:9], ids[21:28]), (ids[28:33], ids[33:])]
        return [Sample.of(Prefix.of(prompt), reply) for prompt, reply in cuts]

    @torch.no_grad()
    def _stock_logprobs(self) -> Tensor:
        parts = []
        with overridden(self._adapters), sdpa_kernel(SDPA_KERNELS):
            for sample in self._trial_samples():
                ids = torch.tensor([*sample.prefix.token_ids, *sample.token_ids.tolist()], device=self.device)
                logits = self.lm(input_ids=ids[None], use_cache=False).logits[0, sample.prefix.length - 1 : -1]
                parts.append(logits.float().log_softmax(-1).gather(1, ids[sample.prefix.length :, None])[:, 0])
        return torch.cat(parts)


def _linear(maker: Maker, inputs: Tensor) -> Tensor:
    return project([maker], inputs)[0]

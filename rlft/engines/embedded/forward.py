"""Calls to the model's own forward: with whole, merged weights if they fit, and else under FSDP2 in lockstep."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from inspect import signature
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rlft.errors import CollectiveError
from rlft.model.families import family_of
from rlft.model.layers import rope_switch
from rlft.model.lora import causal_lm, lora_layers
from rlft.model.memory import cache_values, free_bytes
from rlft.model.overrides import Override
from rlft.model.transformers_private import attention_of
from rlft.model.weights import gathered_copy, merged_weight

OUT_OF_MEMORY = "Out of memory while sampling. Lower --max_completion_length or --max_length, or add GPUs."
# The most of its free memory that a rank gives to a whole copy of a sharded model. Ranks on a CPU share one memory.
GATHERED_SHARE = {"cuda": 0.5, "cpu": 0.0}
PIECE_PAIRS, SHORTEST_PIECE = 2**24, 256  # a long prompt is read in pieces of so many pairs of a query and a key
SWAPPED_TOKENS = range(10, 65)  # for so many tokens, a product on a CPU is faster with its operands swapped
_ATTENTION = {"full_attention", "sliding_attention"}


def _is_mergeable(layer: LoraLayer) -> bool:
    """Whether this is plain LoRA on a layer's `weight`. Other adapters run as they do in training."""
    return not (hasattr(layer, "parameter_name") or layer.lora_variant or any(layer.lora_bias.values()))


def _onednn_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """oneDNN repacks its second operand in every call. A pointwise convolution lets that be the few tokens."""
    if x.numel() // layer.in_features not in SWAPPED_TOKENS:
        return nn.functional.linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()
    image, filters = layer.weight[None, None].permute(0, 3, 1, 2), x.reshape(-1, layer.in_features, 1, 1)
    product = torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), 1)
    outputs = product.contiguous().view(*x.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


class Forward:
    """A causal LM, as the decoders call it."""

    def __init__(self, model: PreTrainedModel | PeftModel) -> None:
        # Adapters sit inside the base model, and PEFT's wrapper would skip the hooks that FSDP2 puts on it.
        self.model = causal_lm(model)
        self.config = self.model.config.get_text_config()
        self.parameters = signature(self.model.forward).parameters
        # Newer releases of transformers call every kind of cache `cache`.
        self.cache_name = next(filter(self.parameters.__contains__, ("cache", "cache_params")), "past_key_values")
        kinds = set(getattr(self.config, "layer_types", None) or ())
        self.is_recurrent = self.cache_name == "cache_params" or kinds == {"linear_attention"}
        self.sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        self._only_attends = kinds <= _ATTENTION if kinds else family_of(self.model).packs
        self._rope_switch = rope_switch(self.config)
        embedding = self.model.get_input_embeddings().weight
        self.dtype, self.device = embedding.dtype, embedding.device
        if isinstance(embedding, DTensor):  # shards may be offloaded to the CPU; their mesh knows where they are used
            self.device = torch.empty(0, device=embedding.device_mesh.device_type).device  # with its index

    def __call__(self, input_ids: Tensor, last: int = 1, **inputs: Any) -> Any:
        """The model's output, with logits for at least the `last` positions."""
        self._on_any_rank(True)
        return self._call(input_ids, last, **inputs)

    def plain(self, token_ids: Sequence[int], last: int) -> Tensor:
        """Logits [last, vocab] of one sample, with no cache, mask or padding."""
        return self(torch.tensor([token_ids], device=self.device), last, use_cache=False).logits[0, -last:]

    def finish(self) -> None:
        """Join the all-gathers of ranks that still decode, then leave the weights sharded."""
        while self._on_any_rank(False):
            self._call(torch.zeros(1, 1, dtype=torch.long, device=self.device), 1, use_cache=False)
        for module in self.sharded:
            module.reshard()

    @property
    def has_whole_weights(self) -> bool:
        return not self.sharded and not getattr(self.model, "is_quantized", False)

    @cached_property
    def cache_bytes(self) -> int:
        """Per token."""
        return cache_values(self.config) * self.dtype.itemsize

    @property
    def logit_bytes(self) -> int:
        """Per sample: the sampler's fp32 copies of the logits, a sort's included."""
        return 40 * self.config.vocab_size

    @property
    def token_bytes(self) -> int:
        """One layer's activations."""
        return 32 * self.config.hidden_size * self.dtype.itemsize

    @cached_property
    def rope_reach(self) -> int | None:
        """The longest context with RoPE's usual frequencies, if a longer one changes those of all its positions."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for each in filter(lambda each: isinstance(each, dict), (rope, *rope.values())):  # it may vary by layer
            if each.get("rope_type") == "longrope":
                return each["original_max_position_embeddings"]
            if each.get("rope_type") == "dynamic":
                return self.config.max_position_embeddings - 1  # below which it goes back to them
        return None

    def piece_length(self, length: int) -> int:
        """How many of a sample's `length` tokens to read at once, since a mask or eager scores grow with both.

        Layers with a state may not go on from a cache by several tokens, and LongRoPE must see the sample's end.
        """
        can_split = self._only_attends and length <= (self._rope_switch or length)
        return min(length, max(SHORTEST_PIECE, PIECE_PAIRS // length)) if can_split else length

    def pass_bytes(self, rows: int, length: int, in_pieces: bool = False) -> int:
        """One layer's activations, with its scores if attention is eager, or else its mask if it needs one."""
        piece = self.piece_length(length) if in_pieces else length
        eager = attention_of(self.config) == "eager"
        per_pair = 12 * getattr(self.config, "num_attention_heads", 1) if eager else 6 * (rows > 1 or piece < length)
        return rows * piece * (self.token_bytes + per_pair * length)

    def merged(self) -> "Forward":
        """The same function without adapters, 4-bit weights under them or shards, where memory allows."""
        adapted = [layer for layer in lora_layers(self.model) if _is_mergeable(layer)]
        if self.sharded:  # gathering once is far cheaper than for every token
            size = sum(parameter.numel() * parameter.itemsize for parameter in self.model.parameters())
            fits = size <= GATHERED_SHARE[self.device.type] * free_bytes(self.device)
            can_merge = len(adapted) == len(list(lora_layers(self.model)))
            return self if self._on_any_rank(not (fits and can_merge)) else Forward(gathered_copy(self.model))
        size = sum(layer.in_features * layer.out_features for layer in adapted) * self.dtype.itemsize
        if not adapted or size > free_bytes(self.device) / 2:
            return self
        if not self.has_whole_weights and not getattr(self.model, "is_loaded_in_4bit", False):
            return self  # 8-bit layers also round their inputs
        # deepcopy uses what it finds in the memo in place of a copy.
        memo: dict[int, Any] = {id(shared): shared for shared in chain(self.model.parameters(), self.model.buffers())}
        for layer in adapted:
            if hasattr((base := layer.get_base_layer()).weight, "quant_state"):
                plain = nn.Linear(base.in_features, base.out_features, device="meta")
                plain.bias = base.bias
            else:
                plain = copy.deepcopy(base, memo)
            memo[id(layer)], plain.weight = plain, nn.Parameter(merged_weight(layer), requires_grad=False)
        return Forward(copy.deepcopy(self.model, memo))

    def faster_linears(self) -> Iterator[Override]:
        """On x86, torch sends fp32 products to MKL, which takes up to twice as long as oneDNN on AMD processors."""
        if self.device.type == "cpu" and torch.backends.mkl.is_available() and self.has_whole_weights:
            for layer in self.model.modules():
                if type(layer) is nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.numel() > 2**16:
                    yield layer, "forward", partial(_onednn_linear, layer)

    def _call(self, input_ids: Tensor, last: int, **inputs: Any) -> Any:
        inputs["logits_to_keep"] = last
        if getattr(self.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # a balancing loss fails on a cache
        for optional in {"logits_to_keep", "position_ids"} - self.parameters.keys():
            inputs.pop(optional, None)
        try:
            return self.model(input_ids=input_ids, **inputs)
        except torch.OutOfMemoryError as error:
            if self.sharded:  # the other ranks wait inside this call, so it cannot be tried again
                raise CollectiveError(OUT_OF_MEMORY) from error
            raise

    def _on_any_rank(self, condition: bool) -> bool:
        if not self.sharded or dist.get_world_size() == 1:
            return condition
        count = torch.tensor(int(condition), device=self.device)
        dist.all_reduce(count)
        return condition or bool(count)

"""Calls to the model's own forward: in lockstep on all ranks under FSDP2, and otherwise with LoRA merged."""

import copy
from collections.abc import Sequence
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

from rlft.model.weights import merged_weight

CPU_MEMORY = 4 * 2**30  # fixed, because in half precision the split into waves can change a sample


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_MEMORY
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def is_mergeable(layer: nn.Module) -> bool:
    """Whether this is plain LoRA on a layer's `weight`. Other adapters run as they do in training."""
    if not isinstance(layer, LoraLayer) or hasattr(layer, "parameter_name"):
        return False
    return not layer.lora_variant and not any(layer.lora_bias.values())


class Forward:
    """A causal LM, as the decoders call it."""

    def __init__(self, model: PreTrainedModel | PeftModel) -> None:
        # Adapters sit inside the base model, and PEFT's wrapper would skip the hooks that FSDP2 puts on it.
        self.model = model.get_base_model() if isinstance(model, PeftModel) else model
        self.config = self.model.config.get_text_config()
        self.parameters = signature(self.model.forward).parameters
        self.sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        embedding = self.model.get_input_embeddings().weight
        self.dtype, self.device = embedding.dtype, embedding.device
        if isinstance(embedding, DTensor):  # shards may be offloaded to the CPU; their mesh knows where they are used
            self.device = torch.device(embedding.device_mesh.device_type)

    def __call__(self, input_ids: Tensor, last: int = 1, **inputs: Any) -> Any:
        """The model's output, with logits for at least the `last` positions."""
        self._any_rank_busy(True)
        return self._call(input_ids, last, **inputs)

    def plain(self, token_ids: Sequence[int], last: int) -> Tensor:
        """Logits [last, vocab] of one row, with no cache, mask or padding."""
        return self(torch.tensor([token_ids], device=self.device), last, use_cache=False).logits[0, -last:]

    def finish(self) -> None:
        """Join the all-gathers of ranks that still decode, then leave the weights sharded."""
        while self._any_rank_busy(False):
            self._call(torch.zeros(1, 1, dtype=torch.long, device=self.device), 1, use_cache=False)
        for module in self.sharded:
            module.reshard()

    @property
    def has_whole_weights(self) -> bool:
        return not self.sharded and not getattr(self.model, "is_quantized", False)

    def merged(self) -> "Forward":
        """The same function without adapter layers, where memory allows. All other weights are shared."""
        adapted = [module for module in self.model.modules() if is_mergeable(module)]
        if not adapted or not self.has_whole_weights:
            return self
        if self.device.type == "cuda" and sum(layer.weight.nbytes for layer in adapted) > free_memory(self.device) / 2:
            return self
        # deepcopy uses what it finds in the memo in place of a copy.
        memo: dict[int, Any] = {id(shared): shared for shared in chain(self.model.parameters(), self.model.buffers())}
        for layer in adapted:
            memo[id(layer)] = plain = copy.deepcopy(layer.get_base_layer(), memo)
            plain.weight = nn.Parameter(merged_weight(layer), requires_grad=False)
        return Forward(copy.deepcopy(self.model, memo))

    def _call(self, input_ids: Tensor, last: int, **inputs: Any) -> Any:
        inputs["logits_to_keep"] = last
        for optional in {"logits_to_keep", "position_ids"} - self.parameters.keys():
            inputs.pop(optional, None)
        return self.model(input_ids=input_ids, **inputs)

    def _any_rank_busy(self, busy: bool) -> bool:
        if not self.sharded:
            return busy
        count = torch.tensor(int(busy), device=self.device)
        dist.all_reduce(count)
        return busy or bool(count)

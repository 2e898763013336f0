"""The policy's weights as a checkpoint would hold them, read without changing the model.

Under FSDP2 everything here is collective: all ranks call it together and consume what it yields.
"""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import cast

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call
from transformers import PreTrainedModel

from rlft.model.lora import TRAINED, breaks_tie, causal_lm, is_adapted, is_tied, lora_layers, unwrapped
from rlft.model.torch_private import is_saved
from rlft.model.transformers_private import as_stored


def whole(tensor: Tensor) -> Tensor:
    """The tensor itself, or all its shards gathered on the compute device."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()
    return tensor.detach()


@torch.no_grad()
def merged_weight(layer: nn.Module, name: str = "weight") -> Tensor:
    """A layer's dequantised weight plus the trained adapter. Without either it is the live tensor: only read it."""
    if not isinstance(layer, LoraLayer):
        return whole(dequantize_module_weight(layer) if name == "weight" else getattr(layer, name))
    weight = merged_weight(layer.base_layer, name)
    if not is_adapted(layer) or name != getattr(layer, "parameter_name", "weight"):
        return weight
    factors = {key: whole(factor) for key, factor in _factors(layer)}
    delta = functional_call(_Delta(layer), {f"layer.{key}": factor for key, factor in factors.items()})
    total = delta.to(weight.device).add_(weight)
    if (lengths := factors.get(f"lora_magnitude_vector.{TRAINED}.weight")) is not None:  # DoRA sets each row's length
        total *= lengths.to(total.device)[:, None] / total.norm(dim=1, keepdim=True)
    return total.to(weight.dtype)


def policy_weights(model: nn.Module, merge: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield (checkpoint name, whole tensor), holding one attention or MLP block at a time.

    A tied head is left out, unless the merge `breaks_tie`. With `merge` false, the adapter is left out.
    """
    base = causal_lm(model)
    slots = _slots(base, "")
    if is_tied(base) and not (merge and breaks_tie(model)):
        head = (base.get_output_embeddings(), "weight")
        slots = (slot for slot in slots if slot[1:] != head)
    # transformers fuses and renames some tensors when it loads them, MoE experts above all, always within a block.
    for _, block in groupby(slots, key=lambda slot: slot[0].rsplit(".", 2)[0]):
        tensors = {key: merged_weight(layer if merge else unwrapped(layer), name) for key, layer, name in block}
        if getattr(base, "is_quantized", False):  # 8-bit weights are dequantised to float32
            tensors = {key: tensor.to(base.dtype) if tensor.ndim == 2 else tensor for key, tensor in tensors.items()}
        yield from as_stored(base, tensors).items()


def gathered_copy(model: nn.Module) -> PreTrainedModel:
    """A sharded model as a plain one on the compute device, with the trained adapter merged."""
    base = causal_lm(model)
    with torch.device("meta"):
        plain = type(base)(base.config)  # FSDP2's subclass constructs the stock class
    tied = is_tied(base) and not breaks_tie(base)
    for key, layer, name in _slots(base, "", saved_only=False):
        if not (tied and layer is base.get_output_embeddings() and name == "weight"):
            owner, value = plain.get_submodule(key.rpartition(".")[0]), merged_weight(layer, name)
            is_parameter = isinstance(getattr(owner, name), nn.Parameter)
            setattr(owner, name, nn.Parameter(value, requires_grad=False) if is_parameter else value)
    if tied:
        plain.get_output_embeddings().weight = plain.get_input_embeddings().weight
    return plain.eval()


def adapter_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the trained LoRA factors under PEFT's checkpoint names, with each layer's scale folded into B."""
    for path, layer in model.named_modules():
        if is_adapted(layer):
            for key, factor in _factors(layer):
                scale = layer.scaling[TRAINED] if "_B." in key else 1.0
                yield f"{path}.{key.replace(f'.{TRAINED}', '')}", whole(factor) * scale


def linear_adapter_rank(model: nn.Module) -> int:
    """The trained adapter's largest rank, if it is plain LoRA on the decoder's linear layers, and otherwise 0."""
    layers = list(filter(is_adapted, lora_layers(model)))
    head = causal_lm(model).get_output_embeddings()
    fits = all(
        isinstance(unwrapped(layer), nn.Linear) and layer is not head and TRAINED not in layer.lora_variant
        for layer in layers
    )
    return max((layer.r[TRAINED] for layer in layers), default=0) if fits else 0


class _Delta(nn.Module):
    """Lets PEFT compute its own update from gathered factors."""

    def __init__(self, layer: LoraLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self) -> Tensor:
        return self.layer.get_delta_weight(TRAINED)


def _factors(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, factor in layer.named_parameters():
        if key.startswith("lora_") and key.split(".")[1] == TRAINED:
            yield key, factor


def _slots(module: nn.Module, prefix: str, saved_only: bool = True) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield (state-dict key without PEFT's wrappers, outermost wrapper, attribute) for each saved tensor."""
    inner = unwrapped(module)
    for name, _ in chain(inner.named_parameters(recurse=False), inner.named_buffers(recurse=False)):
        if not saved_only or is_saved(inner, name):
            yield prefix + name, module, name
    for name, child in inner.named_children():
        yield from _slots(child, f"{prefix}{name}.", saved_only)

"""Spread a model over the ranks with FSDP2, and reach the slices that each rank keeps."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlft.arguments.distributed import Layout
from rlft.errors import UserError
from rlft.model.lora import causal_lm
from rlft.model.pinning import ExactPinning
from rlft.model.transformers_private import decoder_layers
from rlft.runtime.mesh import Mesh

T = TypeVar("T")


def staged(mesh: Mesh, load: Callable[[torch.device], T]) -> T:
    """Load on the device, or for `shard`, with values on the first rank alone, in host memory."""
    device = torch.device("cpu" if mesh.is_main else "meta") if mesh.layout.sharded else mesh.device
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to a meta parameter")  # an adapter's values come from the first rank
        return mesh.together(partial(load, device), stoppable=False)


def shard(root: nn.Module, layout: Layout, device: torch.device, trl_dtype: torch.dtype | None = None) -> None:
    """Hand the first rank's weights to all ranks a layer at a time, each keeping its slice.

    The embedding and the head stay in the root, whose hooks then cover a fused loss. For one of TRL's trainers, weights
    are gathered in `trl_dtype` and gradients are averaged. Ours are summed: samples' weights hold the whole normaliser.
    """
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("data",))
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if layout.offload else OffloadPolicy()
    for unit in [*reversed(decoder_layers(causal_lm(root))), root]:  # inner units first
        weights = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
        if len({weight.dtype for weight in weights if weight.requires_grad}) > 1 or not all(w.ndim for w in weights):
            raise UserError(
                f"FSDP2 cannot shard {type(unit).__name__}, which has scalar weights or trains weights of two "
                "precisions. Try --torch_dtype float32 or --tuner_type lora, or drop --fsdp and --deepspeed."
            )
        materialize(unit, device)
        stock = type(unit)
        with ExactPinning():
            sharded = fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=unit is not root and not layout.stays_gathered,
                mp_policy=MixedPrecisionPolicy(trl_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
                offload_policy=offload,
            )
        if mesh.size() > 1 and not trl_dtype:
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        # FSDP2 swaps in a subclass. The fast paths and transformers itself know a module by these names.
        for name in ("__name__", "__qualname__", "__module__"):
            setattr(type(unit), name, getattr(stock, name))


def materialize(unit: nn.Module, device: torch.device) -> None:
    """Put the first rank's values of all that is not yet sharded on `device`."""
    broadcast = cache(partial(_broadcast, device))  # so tied weights stay tied
    for module in unit.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not isinstance(tensor, DTensor):
                setattr(module, name, broadcast(tensor))


def _broadcast(device: torch.device, tensor: Tensor) -> Tensor:
    value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if dist.get_rank() == 0:
        value.copy_(tensor.detach())
    if dist.get_world_size() > 1:
        dist.broadcast(value, 0)
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def reshard(model: nn.Module) -> None:
    """Drop what a pass without a backward leaves gathered: it would miss the next update."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    """The values that this rank keeps, sharing their memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(parameter: Tensor) -> slice:
    """Where `local(parameter)` lies in the whole."""
    if not isinstance(parameter, DTensor):
        return slice(None)
    rows, mesh = parameter.shape[0], parameter.device_mesh
    start = min(rows, -(-rows // mesh.size()) * mesh.get_local_rank())
    return slice(start, start + len(local(parameter)))


def sharded_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Join each rank's `values`, which have the shape of its `local(parameter)`."""
    if not isinstance(parameter, DTensor):
        return values
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(values, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def gathered_bytes(model: nn.Module, layout: Layout) -> int:
    """What FSDP2 adds to a pass: the root and two layers, each with its gather and gradient buffers."""
    if not layout.sharded:
        return 0

    def cost(module: nn.Module) -> int:
        return sum(p.numel() * (2 * p.itemsize + (p.itemsize + 8) * p.requires_grad) for p in module.parameters())

    lm = causal_lm(model)
    layers = [cost(layer) for layer in decoder_layers(lm)]
    kept = sum(p.numel() * p.itemsize for p in lm.parameters()) if layout.stays_gathered else 0
    return max(0, cost(lm) - sum(layers)) + 2 * max(layers, default=0) + kept

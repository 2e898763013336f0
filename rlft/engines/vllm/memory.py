"""How much of a GPU colocated vLLM takes when the user does not say."""

from typing import Any

import torch

from rlft.arguments.engine import EngineArguments
from rlft.engines.engine import Weights
from rlft.engines.parking import gpu_storages
from rlft.errors import UserError
from rlft.model.memory import GIB, cache_values, free_bytes, optimizer_bytes

# The cache's share of the memory that weights and optimizer leave. An engine that stays awake competes with the update.
SHARE_AWAKE, SHARE_ASLEEP = 0.3, 0.7


def memory_options(args: EngineArguments, policy: Weights, samples: int, max_length: int) -> dict[str, Any]:
    """vLLM's arguments for a cache that holds `samples` sequences of `max_length` tokens, or as many as fit."""
    device, sharing = torch.device("cuda", torch.cuda.current_device()), args.vllm_tensor_parallel_size
    itemsize, (parameters, _) = policy.dtype.itemsize, policy.resident()
    padded_length = max_length + 1024  # whole blocks, and the state of recurrent layers
    sequence = cache_values(policy.config, sharing) * itemsize * padded_length

    weights = policy.count * itemsize // sharing
    held = sum(storage.nbytes() for storage in gpu_storages(parameters).values())
    trained = gpu_storages(parameter for parameter in parameters if parameter.requires_grad)
    optimizer = optimizer_bytes(sum(storage.nbytes() for storage in trained.values()) // itemsize, policy.dtype)
    room = free_bytes(device) + torch.cuda.memory_allocated(device) - weights
    room -= 0 if args.sleep_level and args.offload_model else held
    room -= 0 if args.sleep_level and args.offload_optimizer else optimizer
    if room < sequence:
        raise UserError(
            f"Colocated vLLM needs {(weights + sequence) / GIB:.1f} GiB for its copy of the model and one sequence, "
            f"but training leaves {max(0, room + weights) / GIB:.1f}. Add --sleep_level 2 --offload_optimizer true "
            "--offload_model true, raise --vllm_tensor_parallel_size, lower --max_length, or drop --use_vllm."
        )
    cache = max(sequence, min(samples * sequence, int(room * (SHARE_ASLEEP if args.sleep_level else SHARE_AWAKE))))
    # vLLM checks that this share is free when it starts, but sizes nothing by it.
    share = weights / torch.cuda.get_device_properties(device).total_memory
    return {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": share}

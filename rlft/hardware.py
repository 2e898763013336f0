"""What kernels need to know about a device."""

import sys
from functools import cache

import torch


@cache
def gpu_generation(device: torch.device) -> int:
    """8 for Ampere and Ada, 9 for Hopper, and 0 for a CPU. AMD's own numbers would pass for Hopper's, so it gets 8."""
    if device.type != "cuda":
        return 0
    return 8 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


@cache
def processors(device: torch.device) -> int:
    """Triton's interpreter gets a few, so that it also splits its work."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def runs_triton(device: torch.device) -> bool:
    """Triton is only installed on Linux, and our kernels need NVIDIA's bf16 instructions."""
    return sys.platform == "linux" and not torch.version.hip and gpu_generation(device) >= 8

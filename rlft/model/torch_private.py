"""The private parts of torch that rlft needs. requirements/base.txt bounds the versions that have them."""

from collections.abc import Mapping

import torch
from torch import nn

from rlft.model.overrides import Override

copy_each = torch._foreach_copy_  # from a list of tensors into another, in a few launches


def is_saved(module: nn.Module, name: str) -> bool:
    """Whether one of the module's own tensors is in its state dict."""
    return name not in module._non_persistent_buffers_set


def with_parameters(module: nn.Module, stand_ins: Mapping) -> Override:
    return module, "_parameters", {name: stand_ins.get(own, own) for name, own in module._parameters.items()}

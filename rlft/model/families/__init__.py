"""What is particular to each architecture. A file in this folder is all that it takes to add one."""

import pkgutil
from functools import cache
from importlib import import_module

from transformers import PreTrainedModel

from rlft.model.families.family import Family
from rlft.model.families.ops import Attention, DeltaNet, Ops, Update

__all__ = ["Attention", "DeltaNet", "Family", "Ops", "Update", "family_of", "known_families"]


@cache
def known_families() -> dict[str, type[Family]]:
    """By transformers' `model_type`."""
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    kinds = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return {name: kind for kind in kinds if issubclass(kind, Family) for name in vars(kind).get("model_types", ())}


def family_of(model: PreTrainedModel) -> Family:
    """A model with code of its own may only share a family's name."""
    is_stock = type(model).__module__.startswith("transformers.models.")
    return (known_families().get(model.config.model_type, Family) if is_stock else Family)(model.config)

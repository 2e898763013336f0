"""The private parts of transformers that rlft needs. requirements/base.txt bounds the versions that have them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from rlft.files import read_json
from rlft.model.overrides import Override


def find_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a folder or a hub repository, if it has one."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(source, name, revision=revision, **lenient)
    return Path(found) if found else None


def find_json(source: str, name: str, revision: str | None = None) -> dict[str, Any]:
    return read_json(file) if (file := find_file(source, name, revision)) else {}


def mapped_tensors(path: Path) -> dict[str, Tensor]:
    """Views of a file of weights, so that only what is used is read."""
    return load_state_dict(path, disable_mmap=False)


def adopt_layout(model: PreTrainedModel, stored: Iterable[str]) -> list[str]:
    """Make `as_stored` give the layout of these tensors. Returns those that belong to no layer of the model.

    transformers keeps the conversions that it loaded with, and would also reverse a quantizer's.
    """
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    layers = {name.rpartition(".")[0] for name in state} - {""}
    strangers = []
    for name in stored:
        loaded, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if name not in state and loaded not in state and loaded.rpartition(".")[0] not in layers:
            strangers.append(name)
    model._weight_conversions = [each for each in conversions if each.was_used()]
    return strangers


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, under the names and in the shapes of its checkpoint."""
    return revert_weight_conversion(model, tensors)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def with_attention(model: PreTrainedModel, name: str) -> Override:
    return model.config, "_attn_implementation_internal", name


def attention_of(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def carries_state(model: PreTrainedModel) -> bool:
    """Whether it has a cache that cannot go back to an earlier token. Newer releases say so in `layer_types` alone."""
    return getattr(model, "_is_stateful", False)


def use_one_gpu(training_arguments: Any) -> None:
    """A Trainer would otherwise spread over all GPUs that its process can see."""
    training_arguments._n_gpu = min(training_arguments.n_gpu, 1)


def resume_without_weights(trainer: Any) -> None:
    trainer._load_from_checkpoint = lambda *_: None

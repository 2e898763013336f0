"""What a model was loaded from: a fingerprint of those weights, and the parts that training never sees."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from rlft.arguments.model import ModelArguments
from rlft.errors import UserError
from rlft.files import read_json
from rlft.model.quantised import stored_quantisation
from rlft.model.transformers_private import adopt_layout, find_file, find_json, mapped_tensors

BASE_RECORD = "base_model.json"
WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)  # as transformers looks
# Not chat_template.json, which a processor would prefer to the template that training used.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TENSORS_PER_KIND, VALUES_PER_TENSOR = 64, 1024


@dataclass(frozen=True)
class Origin:
    sources: tuple[tuple[str, str], ...] = ()  # the name and fingerprint of the model, and then of each adapter
    stops: Sequence[Any] = ()  # each `eos_token_id` that its files declare
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # the processor's
    unloaded: dict[str, Tensor] = field(default_factory=dict)  # such as an MTP head, as views of the mapped files
    block_size: tuple[int, ...] = ()  # of their scales, if they are quantised

    def __deepcopy__(self, _: dict) -> Self:
        return self

    def with_adapter(self, path: str, tensors: dict[str, Tensor]) -> Self:
        """An adapter without a record of its base, such as another trainer's, is taken at its word."""
        trained_on = find_json(path, BASE_RECORD).get("fingerprint")
        if not self.sources:
            return self
        if trained_on and trained_on != self.sources[0][1]:
            raise UserError(
                f"{path} was trained on other weights than {self.sources[0][0]} now holds. Give the model that it was "
                f"trained on. To use it with these weights on purpose, delete {BASE_RECORD} from a copy of it."
            )
        return replace(self, sources=(*self.sources, (path, fingerprint(tensors))))


def class_as_shipped(config: PreTrainedConfig) -> Any:
    """Of some multimodal models, AutoModelForCausalLM loads only the text model, whose layers have other names."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    is_whole = whole and whole.__name__ in (config.architectures or ()) and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def origin_of(model: nn.Module) -> Origin:
    """Empty for a model that was built, and not loaded."""
    return getattr(model, "rlft_origin", Origin())


def record_origin(model: PreTrainedModel, args: ModelArguments, config: PreTrainedConfig, stops: Sequence[Any]) -> None:
    """Call on a model that was just loaded. `config` is the stored one."""
    stored = _stored_tensors(args, getattr(config, "transformers_weights", None))
    unloaded = adopt_layout(model, stored)
    layers = {name.rpartition(".")[0] for name in stored.keys() - set(unloaded)} - {""}
    # Without what only describes a loaded layer, such as its scales.
    parts = [name for name in unloaded if layers.isdisjoint((name.rpartition(".")[0], name.rpartition(".weight.")[0]))]
    is_multimodal = config.get_text_config() is not config
    paths = (find_file(args.model, name, args.model_revision) for name in PROCESSOR_FILES * is_multimodal)
    model.rlft_origin = Origin(
        ((args.model, fingerprint(stored)),),
        stops,
        {path.name: read_json(path) for path in paths if path},
        {name: stored[name] for name in parts if model.can_generate()},
        tuple(stored_quantisation(config).get("weight_block_size") or ()),
    )


def fingerprint(stored: dict[str, Tensor]) -> str:
    """Of a sample of each kind of tensor. Their files, and a wider dtype, make no difference."""
    kinds = defaultdict(list)
    for name in sorted(stored):
        kinds[re.sub(r"\d+", "", name)].append(name)
    digests = set()  # so that a tied head may be stored or not
    for names in kinds.values():
        for name in names[:: -(-len(names) // TENSORS_PER_KIND)]:
            values = stored[name].flatten()
            sample = values[max(0, len(values) - VALUES_PER_TENSOR) // 2 :][:VALUES_PER_TENSOR]
            sample = sample.view(torch.uint8) if sample.itemsize == 1 else sample.float()
            digests.add(hashlib.sha256(sample.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _stored_tensors(args: ModelArguments, own_file: str | None) -> dict[str, Tensor]:
    found = (find_file(args.model, name, args.model_revision) for name in ([own_file] if own_file else WEIGHT_FILES))
    first = next(filter(None, found))
    shards = set(read_json(first)["weight_map"].values()) if first.suffix == ".json" else {first.name}
    files = (mapped_tensors(first.with_name(shard)) for shard in sorted(shards))
    return {name: tensor for file in files for name, tensor in file.items()}

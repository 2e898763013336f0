"""What a server accepts from a trainer. Each check raises ValueError, before anything changes."""

import math
import re
from functools import cached_property

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlft.arguments.model import ModelArguments
from rlft.engines.server.protocol import DTYPES, Generate, Slot, TensorTable
from rlft.model.origin import class_as_shipped, record_origin
from rlft.model.transformers_private import as_stored

MAX_COMPLETIONS, MAX_STOPS = 65_536, 4096
FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


class ServedModel:
    def __init__(self, args: ModelArguments, config: PreTrainedConfig) -> None:
        self.name, self.config, self._args = args.model, config, args

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        """The model as a trainer loads it, without its weights."""
        source = {"revision": self._args.model_revision, "trust_remote_code": self._args.trust_remote_code}
        model = class_as_shipped(self.config).from_pretrained(self.name, device_map="meta", use_kernels=False, **source)
        record_origin(model, self._args, self.config, ())
        return model

    def check_table(self, table: TensorTable, max_lora_rank: int) -> None:
        given = {slot.name: slot.shape for slot in table.slots}
        if len(given) < len(table.slots) or not given:
            raise ValueError("An update must name each of its tensors once.")
        if unknown := {slot.dtype for slot in table.slots} - {*DTYPES}:
            raise ValueError(f"A tensor cannot be of type {min(unknown)}.")
        expected = self._adapter_shapes(table.slots, max_lora_rank) if table.adapter else self._shapes()
        for name in sorted(given.keys() | expected.keys()):
            if given.get(name) != expected.get(name):
                raise ValueError(
                    f"The update does not fit {self.name}: {name} is {expected.get(name, 'absent')} here, "
                    f"and {given.get(name, 'absent')} in the update."
                )

    def check_rollout(self, rollout: Generate, max_length: int) -> None:
        sampling, vocabulary = rollout.sampling, self.config.get_text_config().vocab_size
        temperature_fits = sampling.temperature == 0 or 1e-4 <= sampling.temperature < math.inf
        if not (temperature_fits and 0 < sampling.top_p <= 1 and 0 <= sampling.top_k < 2**31):
            raise ValueError("temperature, top_p or top_k is out of range.")
        if len(sampling.stop_token_ids) + len(sampling.stop_words) > MAX_STOPS or not all(sampling.stop_words):
            raise ValueError(f"A rollout may have {MAX_STOPS} stop tokens and words, none of them empty.")
        if sum(len(group.seeds) for group in rollout.groups) > MAX_COMPLETIONS:
            raise ValueError(f"A rollout may have {MAX_COMPLETIONS} completions.")
        for group in rollout.groups:
            if not group.prompt_ids or not 0 < sampling.max_tokens <= max_length - len(group.prompt_ids):
                raise ValueError(
                    f"A prompt of {len(group.prompt_ids)} tokens and a completion of {sampling.max_tokens} do not fit "
                    f"this server's context of {max_length}."
                )
            ids = group.prompt_ids + sampling.stop_token_ids
            if min(ids) < 0 or max(ids) >= vocabulary or not all(0 <= seed < 2**63 for seed in group.seeds):
                raise ValueError("A token id or a seed is out of range.")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        model, tied = self._skeleton, self._skeleton.all_tied_weights_keys
        untied = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
        return {name: tuple(tensor.shape) for name, tensor in as_stored(model, untied).items()}

    def _adapter_shapes(self, slots: tuple[Slot, ...], max_rank: int) -> dict[str, tuple[int, ...]]:
        """Both factors of each linear layer that the update names."""
        layers = dict(self._skeleton.named_modules())
        shapes: dict[str, tuple[int, ...]] = {}
        for slot in slots:
            match = FACTOR.fullmatch(slot.name)
            if match and isinstance(layer := layers.get(match[1]), nn.Linear) and len(slot.shape) == 2:
                rank = slot.shape[0 if ".lora_A." in slot.name else 1]
                if not 0 < rank <= max_rank:
                    raise ValueError(f"This server takes adapters up to rank {max_rank}, not {rank}.")
                shapes[f"base_model.model.{match[1]}.lora_A.weight"] = (rank, layer.in_features)
                shapes[f"base_model.model.{match[1]}.lora_B.weight"] = (layer.out_features, rank)
        return shapes

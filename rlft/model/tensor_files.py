"""Whole tensors in safetensors files, written and read a bounded amount at a time."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from rlft.files import write_json
from rlft.model.adapters import text_model_name
from rlft.model.lora import TRAINED, breaks_tie, causal_lm
from rlft.model.origin import BASE_RECORD, origin_of
from rlft.model.quantised import plain_tensors
from rlft.model.sharding import local_rows
from rlft.model.stops import all_stops
from rlft.model.weights import policy_weights, whole

Named = Iterable[tuple[str, Tensor]]
FILE_BYTES = 2**31


def write_tensors(folder: Path, stem: str, tensors: Named) -> dict[str, str]:
    """Named as transformers does: STEM.safetensors, or STEM-00001-of-00002.safetensors. Returns each tensor's file."""
    parts = []
    for number, bucket in enumerate(_buckets(tensors)):
        save_file(bucket, folder / f"{stem}.{number}", metadata={"format": "pt"})
        parts.append(list(bucket))
        bucket.clear()
    files: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"{stem}-{number + 1:05d}-of-{len(parts):05d}.safetensors" if len(parts) > 1 else f"{stem}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file)
        files |= dict.fromkeys(names, file)
    return files


def _buckets(tensors: Named) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > FILE_BYTES:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses tensors that share memory
        size += tensor.nbytes
    if bucket:
        yield bucket


class TensorReader:
    def __init__(self, folder: Path, stem: str) -> None:
        self.files: dict[str, Path] = {}
        for path in folder.glob(f"{stem}*.safetensors"):
            with safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def read_into(self, values: Tensor, name: str, parameter: Tensor) -> Tensor:
        """Fill `values` with the rows of a saved tensor that this rank keeps of `parameter`. No others are read."""
        if name not in self.files and text_model_name(name) in self.files:  # the first release loaded no wrapper
            name = text_model_name(name)
        if name not in self.files:
            raise ValueError(f"it lacks {name}")
        with safe_open(self.files[name], "pt") as file:
            saved = file.get_tensor(name)  # a view of the mapped file
            if saved.shape != parameter.shape:
                raise ValueError(f"its {name} has the shape {list(saved.shape)}, and not {list(parameter.shape)}")
            return values.copy_(saved[local_rows(parameter)] if saved.ndim else saved)


def model_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What `write_model` saves. Under FSDP2 all ranks have to run through it."""
    if isinstance(model, PeftModel):
        return ((name, whole(weight)) for name, weight in model.named_parameters() if weight.requires_grad)
    return policy_weights(model)


def write_model(
    folder: Path, model: nn.Module, tensors: Named, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype | None = None
) -> None:
    """What `save_pretrained` writes, which would need all weights at once. The tokenizer only gives stop tokens."""
    base = causal_lm(model)
    origin, dtype = origin_of(base), dtype or base.dtype
    if isinstance(model, PeftModel):
        adapter = {name: tensor.cpu() for name, tensor in tensors}
        model.save_pretrained(folder, selected_adapters=[TRAINED], save_embedding_layers=False, state_dict=adapter)
        write_json(folder / BASE_RECORD, {"fingerprint": origin.sources[0][1] if origin.sources else None})
    else:
        _write_weights(folder, chain(tensors, plain_tensors(origin.unloaded, origin.block_size, dtype)))
        _write_config(folder, base, dtype)
        for name, content in origin.files.items():
            write_json(folder / name, content)
    if base.can_generate():
        generation = copy.deepcopy(base.generation_config)
        generation.eos_token_id = list(all_stops(origin.stops, tokenizer)) or None
        generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published values


def _write_weights(folder: Path, tensors: Named) -> None:
    files = write_tensors(folder, "model", tensors)
    if len(shards := set(files.values())) > 1:
        size = sum((folder / shard).stat().st_size for shard in shards)
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _write_config(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Of the weights as `policy_weights` gives them: merged and dequantised."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in config, config.get_text_config():
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
        if breaks_tie(model):
            part.tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)

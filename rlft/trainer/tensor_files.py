"""Whole tensors in safetensors files, written and read a bounded amount at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from rlft.model.lora import TRAINED
from rlft.model.sharding import local_rows
from rlft.model.weights import policy_weights, whole
from rlft.trainer.run_folder import write_json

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


def write_model(folder: Path, model: PreTrainedModel | PeftModel, tensors: Named) -> None:
    """The folder that `save_pretrained` writes, which would need all weights at once."""
    if isinstance(model, PeftModel):
        adapter = {name: tensor.cpu() for name, tensor in tensors}
        model.save_pretrained(folder, selected_adapters=[TRAINED], save_embedding_layers=False, state_dict=adapter)
        return
    files = write_tensors(folder, "model", tensors)
    if len(set(files.values())) > 1:
        size = sum(weight.numel() * weight.itemsize for weight in model.parameters())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    if model.can_generate():  # its own save_pretrained refuses values that some published models have
        model.generation_config.to_json_file(folder / "generation_config.json")

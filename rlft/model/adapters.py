"""Load a saved adapter exactly, or refuse it."""

import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import Tensor, nn

from rlft.checkpoints.saved import check_files
from rlft.errors import UserError
from rlft.model.origin import origin_of
from rlft.model.transformers_private import find_json

TRAINED, REFERENCE = "default", "reference"
# The settings that every role reproduces, and those that have no bearing on a saved adapter. Others must be off.
_UNDERSTOOD = """
    r lora_alpha use_rslora use_dora rank_pattern alpha_pattern target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern fan_in_fan_out lora_dropout inference_mode base_model_name_or_path revision
    peft_version auto_mapping eva_config megatron_core qalora_group_size lora_dtype lorap_lr_ratio lorap_emb_lr
""".split()  # noqa: SIM905
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # PiSSA and its like also change the base weights
}
_PREFIX = "base_model.model."
_TEXT_PART = re.compile(r"\b(language|text)_model\.")


def read_adapter_config(path: str) -> LoraConfig:
    try:
        settings = find_json(path, "adapter_config.json")
    except (OSError, ValueError):
        settings = {}
    if not settings:
        raise UserError(f"{path!r} is not an adapter: give a checkpoint folder with adapter_config.json.")
    for name, value in sorted(settings.items(), key=lambda setting: setting[0] != "peft_type"):
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise _more_than_lora(path, f"its {name} is {value!r:.80}")
    known = LoraConfig().to_dict().keys() - {"eva_config"}
    try:
        return LoraConfig(**{name: settings[name] for name in known & settings.keys()} | {"init_lora_weights": True})
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read the adapter_config.json of {path!r}: {error}") from error


def attach_adapter(model: nn.Module, path: str, name: str = TRAINED) -> PeftModel:
    """Load a saved LoRA adapter beside the model's weights."""
    config = read_adapter_config(path)
    check_files(Path(path))
    trained_on, config.base_model_name_or_path = config.base_model_name_or_path, None
    try:
        tensors = load_peft_weights(path, device="cpu")
        base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        base.rlft_origin = origin_of(base).with_adapter(path, tensors)
        if not any(map(_TEXT_PART.search, tensors)) and any(_TEXT_PART.search(key) for key in base.state_dict()):
            tensors = _moved_into_wrapper(tensors, config, base)
        factors = {key: tensor for key, tensor in tensors.items() if ".lora_" in key}
        model = add_adapter(model, config, name)
        report = set_peft_model_state_dict(model, factors, name)
        if strays := [*report.unexpected_keys, *(key for key in report.missing_keys if _is_factor(key, name))]:
            raise ValueError(f"{len(strays)} tensors are missing or left over, such as {strays[0]}")
    except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise UserError(
            f"The adapter {path!r} is incomplete or does not fit this model; it was trained on {trained_on!r}. "
            f"{' '.join(str(error).split()):.300}"
        ) from error
    _check_exact(model, path, name, {key: tensor for key, tensor in tensors.items() if key not in factors})
    return model


def add_adapter(model: Any, config: LoraConfig, name: str = TRAINED) -> PeftModel:
    targets = config.target_modules
    if isinstance(model, PeftModel):
        model.add_adapter(name, config)
    else:
        model = get_peft_model(model, config, name)
    if not config.target_parameters:  # peft shortens the names, and on loading would take some for a mixture's experts
        model.peft_config[name].target_modules = targets
    return model


def adapter_parameters(model: nn.Module, name: str) -> list[nn.Parameter]:
    return [parameter for key, parameter in model.named_parameters() if _is_factor(key, name)]


def text_model_name(name: str) -> str:
    """What a multimodal model's layer is called when its text model is loaded alone."""
    return _TEXT_PART.sub("", name, count=1)


def _is_factor(key: str, adapter: str) -> bool:
    return "lora_" in key and adapter in key.split(".")


def _moved_into_wrapper(tensors: dict[str, Tensor], config: LoraConfig, base: nn.Module) -> dict[str, Tensor]:
    """An adapter that was trained on the text model alone. Also points `config` at the layers' new places."""
    layers = {text_model_name(name): name for name, _ in base.named_modules()}
    fused = tuple(config.target_parameters or ())
    holders = {name.rpartition(".")[0] for name, _ in base.named_parameters() if name.endswith(fused)}
    moved, targets = {}, set()
    for key, tensor in tensors.items():
        old = re.split(r"\.(?:base_layer\.|lora_|weight$)", key.removeprefix(_PREFIX))[0]
        moved[key.replace(_PREFIX + old, _PREFIX + layers[old])] = tensor
        if ".lora_" in key and layers[old] not in holders:
            targets.add(layers[old])
    config.target_modules = targets
    return moved


def _check_exact(model: PeftModel, path: str, name: str, copies: dict[str, Tensor]) -> None:
    """peft stores `copies` of some base weights, which must be the model's own."""
    for layer in model.modules():
        is_dora = isinstance(layer, LoraLayer) and name in layer.lora_variant
        if is_dora and not isinstance(layer.get_base_layer(), nn.Linear):
            raise _more_than_lora(path, f"it has DoRA on a layer of the kind {type(layer.get_base_layer()).__name__}")
    own = dict(model.named_parameters(remove_duplicate=False))
    for key, copy in copies.items():
        weight: Any = own.get(key)
        if weight is None or weight.shape != copy.shape or not (weight.is_meta or _same(weight, copy)):
            raise _more_than_lora(path, f"it has its own {key.removeprefix(_PREFIX)}")


def _same(weight: Tensor, copy: Tensor) -> bool:
    narrower = min(weight.dtype, copy.dtype, key=lambda dtype: dtype.itemsize)
    return weight.detach().to("cpu", narrower).equal(copy.to(narrower))


def _more_than_lora(path: str, reason: str) -> UserError:
    return UserError(
        f"{path!r} is more than plain LoRA or DoRA: {reason}. "
        "Merge it into its model with peft, and give the result as the model."
    )

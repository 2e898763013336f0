"""Choose which weights train, and manage LoRA adapters."""

import copy
import re
import warnings
from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from rlft.arguments.model import TunerArguments
from rlft.errors import UserError

TRAINED, REFERENCE = "default", "reference"
# Their fused kernels read out_proj's weight directly, so peft refuses to adapt it.
MAMBAS = frozenset({"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"})


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a peft wrapper. Its layers hold the adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def lora_layers(model: nn.Module) -> Iterator[LoraLayer]:
    return (module for module in model.modules() if isinstance(module, LoraLayer))


def adapter_parameters(model: nn.Module, name: str) -> list[nn.Parameter]:
    return [p for key, p in model.named_parameters() if "lora_" in key and name in key.split(".")]


def attach_adapter(model: nn.Module, path: str, name: str = TRAINED) -> PeftModel:
    """Load a saved LoRA adapter beside the model's weights."""
    try:
        config = PeftConfig.from_pretrained(path)
    except ValueError as error:
        raise UserError(f"{path!r} is not an adapter: give a checkpoint folder with adapter_config.json.") from error
    if not isinstance(config, LoraConfig) or config.modules_to_save or config.bias != "none":
        raise UserError(
            f"{path!r} is more than plain LoRA. Merge it into its model with peft, and give that as --model."
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found (missing|unexpected) adapter keys")  # peft would load the rest
            if isinstance(model, PeftModel):
                model.load_adapter(path, name)
                return model
            return PeftModel.from_pretrained(model, path, name)
    except (OSError, RuntimeError, SafetensorError, UserWarning, ValueError) as error:
        raise UserError(
            f"The adapter {path!r} is incomplete or does not fit this model; it was trained on "
            f"{config.base_model_name_or_path!r}."
        ) from error


def make_trainable(model: nn.Module, tuner: TunerArguments, seed: int) -> nn.Module:
    """Unfreeze all weights or a LoRA adapter. An attached adapter trains on, or is merged for full tuning."""
    if tuner.tuner_type == "full":
        if getattr(model, "is_quantized", False):
            raise UserError("This model's weights are stored quantised, so it needs --tuner_type lora.")
        merged = model.merge_and_unload() if isinstance(model, PeftModel) else model
        merged.requires_grad_(True)
        for tower in _towers(merged):  # they would get no gradient, but weight decay and optimizer state
            tower.requires_grad_(False)
        return merged
    if not isinstance(model, PeftModel):
        torch.manual_seed(seed)  # every rank draws the same adapter
        model = _add_adapter(model, tuner)
    for parameter in adapter_parameters(model, TRAINED):
        parameter.requires_grad_(True)
    return model.eval()


def _towers(model: PreTrainedModel) -> list[nn.Module]:
    """The parts of a multimodal model that are there for images or sound."""
    if model.config.get_text_config() is model.config:
        return []
    parts, decoder = list(model.base_model.children()), model.get_decoder()
    return [part for part in parts if part is not decoder] if decoder in parts else []


def _excluded(model: PreTrainedModel, by_default: bool) -> Iterator[str]:
    """Patterns of the layers that get no adapter."""
    towers = _towers(model)
    for name, module in model.named_modules():
        if module in towers:
            yield rf"{re.escape(name)}(\..*)?"
        elif isinstance(module, nn.Linear) and type(module).__name__.endswith("Router"):  # it returns a tuple
            yield re.escape(name)
    if by_default and model.config.model_type in MAMBAS:
        yield r".*\.out_proj"


def _add_adapter(model: PreTrainedModel, tuner: TunerArguments) -> PeftModel:
    targets = "all-linear" if tuner.target_modules == ("all-linear",) else list(tuner.target_modules)
    if targets != "all-linear":
        names = [f".{name}" for name, _ in model.named_modules()]
        if unknown := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
            linear = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear)})
            raise UserError(f"--target_modules: the model has no {unknown[0]}. Its linear layers: {', '.join(linear)}.")
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=tuner.lora_rank,
        lora_alpha=tuner.lora_alpha,
        use_rslora=tuner.use_rslora,
        target_modules=targets,
        exclude_modules="|".join(_excluded(model, by_default=targets == "all-linear")) or None,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--target_modules: {str(error).split('Currently')[0][:300]}") from error


def copy_adapter(model: PeftModel) -> None:
    """Keep the trained adapter's present weights under the name REFERENCE."""
    # Not by add_adapter, which misses the dense layers of a mixture of experts that is adapted already.
    for layer in list(lora_layers(model)):
        for by_name in (*vars(layer).values(), *layer.children()):
            if isinstance(by_name, dict | nn.ModuleDict | nn.ParameterDict) and TRAINED in by_name:
                by_name[REFERENCE] = copy.deepcopy(by_name[TRAINED])

"""Choose which weights train, and manage LoRA adapters."""

import copy
from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from rlft.arguments.model import TunerArguments
from rlft.errors import UserError

TRAINED, REFERENCE = "default", "reference"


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
        if isinstance(model, PeftModel):
            model.load_adapter(path, name)
            return model
        return PeftModel.from_pretrained(model, path, name)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The adapter {path!r} does not fit this model; it was trained on {config.base_model_name_or_path!r}."
        ) from error


def make_trainable(model: nn.Module, tuner: TunerArguments, seed: int) -> nn.Module:
    """Unfreeze all weights or a LoRA adapter. An attached adapter trains on, or is merged for full tuning."""
    if tuner.tuner_type == "full":
        merged = model.merge_and_unload() if isinstance(model, PeftModel) else model
        return merged.requires_grad_(True)
    if not isinstance(model, PeftModel):
        torch.manual_seed(seed)  # every rank draws the same adapter
        model = _add_adapter(model, tuner)
    for parameter in adapter_parameters(model, TRAINED):
        parameter.requires_grad_(True)
    return model.eval()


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
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--target_modules: {str(error).split('Currently')[0][:300]}") from error


def freeze_copy_of_adapter(model: PeftModel) -> None:
    """Keep the trained adapter's present weights under the name REFERENCE."""
    model.add_adapter(REFERENCE, copy.deepcopy(model.peft_config[TRAINED]))
    for frozen, live in zip(adapter_parameters(model, REFERENCE), adapter_parameters(model, TRAINED), strict=True):
        torch.utils.swap_tensors(frozen, nn.Parameter(live.detach().clone(), requires_grad=False))

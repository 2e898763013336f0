"""Choose which weights train, and manage LoRA adapters."""

import copy
import logging
import re
from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlft.arguments.model import TunerArguments
from rlft.checkpoints.saved import STATE, Saved
from rlft.errors import UserError
from rlft.model.adapters import REFERENCE, TRAINED, adapter_parameters, add_adapter, text_model_name
from rlft.model.families import Family, known_families
from rlft.model.origin import origin_of
from rlft.model.quantised import check_trainable, why_never_plain

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")  # peft finds fused experts by these names
ROUTER = re.compile(r"\b(router|shared_expert_gate|(mlp|moe|block_sparse_moe|feed_forward|mixer)\.gate)(\.|$)")


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a peft wrapper. Its layers hold the adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def lora_layers(model: nn.Module) -> Iterator[LoraLayer]:
    return (module for module in model.modules() if isinstance(module, LoraLayer))


def unwrapped(layer: nn.Module) -> nn.Module:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def is_adapted(layer: nn.Module) -> bool:
    return isinstance(layer, LoraLayer) and TRAINED in layer.r


def is_tied(base: PreTrainedModel) -> bool:
    head = base.get_output_embeddings()  # a classifier has none
    return head is not None and unwrapped(base.get_input_embeddings()).weight is unwrapped(head).weight


def breaks_tie(model: nn.Module) -> bool:
    """Whether the head and the embedding share a weight, but differ once the adapter is merged."""
    base = causal_lm(model)
    return is_tied(base) and (is_adapted(base.get_input_embeddings()) or is_adapted(base.get_output_embeddings()))


def merged(model: nn.Module) -> nn.Module:
    """The model with its adapter merged in place. A quantised one keeps it apart, since merging would round again."""
    if not isinstance(model, PeftModel) or getattr(model, "is_quantized", False):
        return model
    if breaks_tie(model):
        head = unwrapped(model.get_output_embeddings())
        head.weight = copy.deepcopy(head.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def make_trainable(model: nn.Module, tuner: TunerArguments, seed: int, resumed: Saved | None = None) -> nn.Module:
    """Unfreeze all weights or a LoRA adapter. An attached adapter trains on, or is merged for full tuning."""
    check_trainable(model)
    if tuner.tuner_type == "full" and getattr(model, "is_quantized", False):
        raise UserError("This model's weights are stored quantised, so it needs --tuner_type lora.")
    if reason := why_never_plain(model, origin_of(model).unloaded):
        if tuner.tuner_type == "full" or not causal_lm(model).can_generate():  # a reward model is saved merged
            raise UserError(f"This model could not be saved whole: {reason}. Give the unquantised model.")
        logger.warning("The adapter will load on this model in peft, but cannot be exported: %s.", reason)
    if tuner.tuner_type == "full":
        model = merged(model).requires_grad_(True)
        for tower in _towers(model):  # they would get no gradient, but weight decay and optimizer state
            tower.requires_grad_(False)
        return model
    if not isinstance(model, PeftModel):
        torch.manual_seed(seed)  # every rank draws the same adapter
        model = _new_adapter(model, tuner, resumed)
    for parameter in adapter_parameters(model, TRAINED):
        parameter.requires_grad_(True)
    return model.eval()


def _towers(model: PreTrainedModel) -> list[nn.Module]:
    """The parts of a multimodal model that are there for images or sound."""
    if model.config.get_text_config() is model.config:
        return []
    parts, text = list(model.base_model.children()), {model.get_decoder(), model.get_output_embeddings()}
    towers = [part for part in parts if text.isdisjoint(part.modules())]
    return towers if len(towers) < len(parts) else []


def _excluded(model: PreTrainedModel, by_default: bool) -> Iterator[str]:
    """Patterns of the layers that get no adapter."""
    towers = _towers(model)
    for name, module in model.named_modules():
        if module in towers:
            yield rf"{re.escape(name)}(\..*)?"
        elif isinstance(module, nn.Linear) and type(module).__name__.endswith("Router"):  # it returns a tuple
            yield re.escape(name)
    if by_default:  # peft goes by the name, also for a model with code of its own
        yield from (rf".*\.{name}" for name in known_families().get(model.config.model_type, Family).unadapted)


def _all_linear(model: PreTrainedModel, excluded: str, resumed: Saved | None) -> str | list[str]:
    """The decoder's linear layers. To peft the word also means routers, fused experts and a classifier's head."""
    decoder = set((model if model.can_generate() else model.base_model).modules()) - {model.get_output_embeddings()}
    layers = {name: layer for name, layer in model.named_modules() if not re.fullmatch(excluded, name)}
    chosen = {name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) and layer in decoder}
    chosen = {name for name in chosen if not ROUTER.search(name)}
    if resumed and set(map(text_model_name, _adapted_in(resumed))) - set(map(text_model_name, chosen)):
        return ALL_LINEAR  # the first release left the choice to peft
    others = (layers.keys() | dict(model.named_parameters()).keys()) - chosen
    short = {name.rpartition(".")[2] for name in chosen}
    return sorted(short if short.isdisjoint(name.rpartition(".")[2] for name in others) else chosen)


def _adapted_in(checkpoint: Saved) -> Iterator[str]:
    for path in (checkpoint.path / STATE).glob("tensors*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from (match[1] for match in map(re.compile(r"\w+/(.+)\.lora_").match, file.keys()) if match)


def _new_adapter(model: PreTrainedModel, tuner: TunerArguments, resumed: Saved | None) -> PeftModel:
    named = [name for name in tuner.target_modules if name != ALL_LINEAR]
    by_default = ALL_LINEAR in tuner.target_modules
    _check_targets(model, named, also=EXPERT_LAYERS)
    excluded = "|".join(_excluded(model, by_default))
    linear = _all_linear(model, excluded, None if named else resumed) if by_default else []
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=tuner.lora_rank,
        lora_alpha=tuner.lora_alpha,
        use_rslora=tuner.use_rslora,
        target_modules=[*linear, *named] if named else linear,
        exclude_modules=excluded or None,
    )
    try:
        adapted = add_adapter(model, config)
    except ValueError as error:
        raise UserError(f"--target_modules: {str(error).split('Currently')[0][:300]}") from error
    if not config.target_parameters:
        _check_targets(model, named)
    return adapted


def _check_targets(model: PreTrainedModel, targets: list[str], also: tuple[str, ...] = ()) -> None:
    names = [f".{name}" for name, _ in model.named_modules()]
    if any(name.endswith(".experts") for name in names):
        names += [f".{name}" for name in also]
    if unknown := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
        layers = (name for name, m in model.named_modules() if isinstance(m, nn.Linear) and ".lora_" not in name)
        linear = sorted({name.removesuffix(".base_layer").rpartition(".")[2] for name in layers})
        raise UserError(f"--target_modules: the model has no {unknown[0]}. Its linear layers: {', '.join(linear)}.")


def copy_adapter(model: PeftModel) -> None:
    """Keep the trained adapter's present weights under the name REFERENCE."""
    # Not by add_adapter, which misses the dense layers of a mixture of experts that is adapted already.
    for layer in list(lora_layers(model)):
        for by_name in (*vars(layer).values(), *layer.children()):
            if isinstance(by_name, dict | nn.ModuleDict | nn.ParameterDict) and TRAINED in by_name:
                by_name[REFERENCE] = copy.deepcopy(by_name[TRAINED])

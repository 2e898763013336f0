"""Load a model, its tokenizer and its stop tokens, from the hub or a folder."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlft.arguments.model import ModelArguments
from rlft.arguments.templates import check_template
from rlft.checkpoints.saved import check_files
from rlft.errors import UserError
from rlft.model.adapters import attach_adapter, read_adapter_config
from rlft.model.origin import class_as_shipped, record_origin
from rlft.model.quantised import finish_loading, quantisation_for, stored_quantisation
from rlft.model.stops import all_stops
from rlft.model.transformers_private import find_file, find_json

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def find_device() -> torch.device:
    """This process's GPU, or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"Process {index} has no GPU: this machine shows {torch.cuda.device_count()}. "
            "Lower NPROC_PER_NODE or widen CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def _source(args: ModelArguments, part: str) -> Iterator[dict[str, Any]]:
    try:
        yield {"revision": args.model_revision, "trust_remote_code": args.trust_remote_code}
    except torch.OutOfMemoryError:
        raise
    except (ImportError, OSError, RuntimeError, SafetensorError, StrictDataclassError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        remedy = "Give a Hugging Face id or a causal language model's folder."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, add --trust_remote_code true."
        raise UserError(f"Cannot load the {part} of {args.model!r}: {cause}\n{remedy}") from error


def load_config(args: ModelArguments) -> PreTrainedConfig:
    """Every command begins with this, so an adapter that cannot be used is refused here."""
    for adapter in args.adapters:
        read_adapter_config(adapter)
    with _source(args, "config") as source:
        return AutoConfig.from_pretrained(args.model, **source)


def tokenizer_source(args: ModelArguments) -> str:
    """An adapter that was saved with a tokenizer was trained with it. Only the model may bring code."""
    for adapter in args.adapters:
        has_code = "auto_map" in find_json(adapter, "tokenizer_config.json")
        if not has_code and any(find_file(adapter, name) for name in VOCABULARIES):
            return adapter
    return args.model


def load_tokenizer(args: ModelArguments) -> PreTrainedTokenizerBase:
    config, name = load_config(args), tokenizer_source(args)
    with _source(args if name == args.model else replace(args, model=name, model_revision=None), "tokenizer") as source:
        # Mistral's own format, which wins once vLLM has installed it, has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, mistral_format=False, **source)
    if name == args.model:
        for adapter in args.adapters:
            _take_prompting(tokenizer, adapter)
    check_template(args.template, tokenizer)
    return tokenizer


def _take_prompting(tokenizer: PreTrainedTokenizerBase, adapter: str) -> None:
    """The template and end token of an adapter whose tokenizer is the model's."""
    settings = find_json(adapter, "tokenizer_config.json")
    file = find_file(adapter, "chat_template.jinja")
    if isinstance(template := file.read_text(encoding="utf-8") if file else settings.get("chat_template"), str):
        tokenizer.chat_template = template
    if end := settings.get("eos_token"):
        tokenizer.eos_token = end["content"] if isinstance(end, dict) else end
        if tokenizer.eos_token not in tokenizer.get_vocab():
            raise UserError(
                f"{adapter} ends its replies with {tokenizer.eos_token}, which the model's tokenizer lacks."
            )


def stop_token_ids(args: ModelArguments, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Every end token that the model, its adapter or the tokenizer declares, and the template's end of turn."""
    return all_stops(_declared_stops(args, load_config(args)), tokenizer)


def _declared_stops(args: ModelArguments, config: PreTrainedConfig) -> list[Any]:
    sources = [(args.model, args.model_revision), *((adapter, None) for adapter in args.adapters)]
    files = [find_json(name, "generation_config.json", revision).get("eos_token_id") for name, revision in sources]
    return files + [getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())]


def choose_dtype(args: ModelArguments, config: PreTrainedConfig, device: torch.device) -> torch.dtype:
    if args.torch_dtype:
        return getattr(torch, args.torch_dtype)
    # Most CPUs emulate half precision, many times slower than float32.
    return torch.float32 if device.type == "cpu" else config.dtype or torch.float32


def load_model(args: ModelArguments, device: torch.device, classifier: bool = False) -> PreTrainedModel:
    """The frozen model on `device` with `--adapters` attached, in eval mode: dropout is never on.

    A `classifier` gives one score, from a head that is new unless the model has one.
    """
    config = load_config(args)
    has_scores = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if has_scores and not (classifier and config.num_labels == 1):
        raise UserError(
            f"{args.model!r} is a classifier, which cannot be --model here. A reward model goes in --reward_model."
        )
    dtype = choose_dtype(args, config, find_device())  # `device` may only be where it waits to be sharded
    # Newer releases would fetch kernels from the hub and swap them into the layers.
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}, "use_kernels": False}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA drops the cap without a word
    if getattr(config, "rescale_every", None):
        options["rescale_every"] = 0  # in eval mode RWKV would divide its weights in place, and they would be saved so
    if classifier:
        options["num_labels"] = 1
    check_files(Path(args.model))
    kind = AutoModelForSequenceClassification if classifier else class_as_shipped(config)
    with _source(args, "weights") as source, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")  # only to have it dequantised
        if quantisation := quantisation_for(args, config, dtype):
            options["quantization_config"] = quantisation
        model, report = kind.from_pretrained(args.model, output_loading_info=True, **source, **options)
    if missing := sorted(set(report["missing_keys"]) - ({"score.weight"} if classifier else set())):
        raise UserError(
            f"{args.model!r} lacks {len(missing)} weights of a causal language model, such as {missing[0]}. "
            "They would start as noise: give a complete model."
        )
    finish_loading(model, dtype, bool(stored_quantisation(config)))
    record_origin(model, args, config, _declared_stops(args, config))
    for adapter in args.adapters:
        model = attach_adapter(model, adapter)
    return model.requires_grad_(False).eval()

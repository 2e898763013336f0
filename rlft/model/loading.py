"""Load a model, its tokenizer and its stop tokens, from the hub or a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlft.arguments.model import ModelArguments
from rlft.errors import UserError
from rlft.model.lora import attach_adapter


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
        raise UserError(
            f"Cannot load the {part} of {args.model!r}: {cause}\n"
            "Give a Hugging Face id or a causal language model's folder."
        ) from error


def load_config(args: ModelArguments) -> PreTrainedConfig:
    with _source(args, "config") as source:
        return AutoConfig.from_pretrained(args.model, **source)


def load_tokenizer(args: ModelArguments) -> PreTrainedTokenizerBase:
    with _source(args, "tokenizer") as source:
        return AutoTokenizer.from_pretrained(args.model, **source)


def stop_token_ids(args: ModelArguments, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Every end token that the tokenizer, the config or the generation config declares."""
    config = load_config(args)
    declared = [getattr(each, "eos_token_id", None) for each in (tokenizer, config, config.get_text_config())]
    with suppress(OSError):  # a model need not have a generation config
        declared.append(GenerationConfig.from_pretrained(args.model, revision=args.model_revision).eos_token_id)
    ids = {i for entry in declared for i in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(i for i in ids if i is not None))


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
    if args.quant_method:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=args.quant_bits == 4,
            load_in_8bit=args.quant_bits == 8,
            bnb_4bit_quant_type=args.bnb_4bit_quant_type,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=True,
        )
    kind = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    with _source(args, "weights") as source:
        model, report = kind.from_pretrained(args.model, output_loading_info=True, **source, **options)
    if missing := sorted(set(report["missing_keys"]) - ({"score.weight"} if classifier else set())):
        raise UserError(
            f"{args.model!r} lacks {len(missing)} weights of a causal language model, such as {missing[0]}. "
            "They would start as noise: give a complete model."
        )
    for module in model.modules():
        # In eval mode bitsandbytes would repack 4-bit weights on a CPU into a form that passes no gradient back.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    for adapter in args.adapters:
        model = attach_adapter(model, adapter)
    return model.requires_grad_(False).eval()

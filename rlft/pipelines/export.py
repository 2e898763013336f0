"""`rlft export`: a checkpoint as a plain model folder that prompts itself as in training."""

import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn

from rlft.arguments.checkpoint import serving_template
from rlft.arguments.export import ExportArguments
from rlft.console import as_text, log_to_terminal
from rlft.errors import RunError
from rlft.model.loading import choose_dtype, find_device, load_config, load_model, load_tokenizer
from rlft.model.lora import lora_layers
from rlft.model.weights import breaks_tie, merged_weight


def run(args: ExportArguments) -> Path:
    log_to_terminal()
    tokenizer = load_tokenizer(args.model)
    tokenizer.chat_template = serving_template(tokenizer, args.template)
    # The precision that this machine trains in. Merging needs no GPU.
    dtype = str(choose_dtype(args.model, load_config(args.model), find_device())).removeprefix("torch.")
    model = _merged(load_model(replace(args.model, torch_dtype=dtype), torch.device("cpu")))  # type: ignore[arg-type]
    target = Path(str(args.output_dir)).expanduser()
    try:
        _save(target, model, tokenizer, {**asdict(args.template), "stop_words": args.stop_words})
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {target}: {error}") from error
    print(as_text(f"Saved a {dtype} model in {target}\nServe it with: rlft deploy --model {target}"))
    return target


def _merged(model: Any) -> Any:
    """Each weight is rounded once, and a tie that the adapter breaks is recorded as broken."""
    if not isinstance(model, PeftModel):
        return model
    if breaks_tie(model):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for layer in list(lora_layers(model)):
        name = getattr(layer, "parameter_name", "weight")
        setattr(layer.get_base_layer(), name, nn.Parameter(merged_weight(layer, name), requires_grad=False))
    return model.unload()


def _save(target: Path, model: Any, tokenizer: Any, prompting: dict[str, Any]) -> None:
    """Written aside first, so that a failed export leaves nothing that looks like a model."""
    draft = target.resolve().with_name(f".{target.resolve().name}.{os.getpid()}.partial")
    try:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        (draft / "args.json").write_text(json.dumps(prompting, indent=2) + "\n", encoding="utf-8")
        target.mkdir(exist_ok=True)
        for stale in [*target.glob("model*.safetensors*"), *target.glob("adapter_config.json")]:
            stale.unlink()  # transformers would load these in place of the new weights
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
            shutil.move(file, target / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)

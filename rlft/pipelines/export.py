"""`rlft export`: a checkpoint as a plain model folder that prompts itself as in training."""

import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedTokenizerBase

from rlft.arguments.export import ExportArguments
from rlft.arguments.templates import serving_template
from rlft.checkpoints.saved import ARGS, HELD_OUT
from rlft.console import as_text, log_to_terminal
from rlft.errors import RunError
from rlft.files import read_json, write_json
from rlft.model.loading import choose_dtype, find_device, load_config, load_model, load_tokenizer
from rlft.model.lora import causal_lm, check_saves_whole
from rlft.model.tensor_files import write_model
from rlft.model.weights import policy_weights

# Left from another model, these would be read in place of what the export holds, or as if they described it.
STALE = (
    *("model*.safetensors*", "adapter_config.json", "checkpoint.json", HELD_OUT, "*processor_config.json"),
    *(
        "tekken.json",
        "chat_template.json",
        "additional_chat_templates/*",
        "special_tokens_map.json",
        "added_tokens.json",
    ),
)


def run(args: ExportArguments) -> Path:
    log_to_terminal()
    tokenizer = load_tokenizer(args.model)
    # The precision that this machine trains in. Merging needs no GPU.
    dtype = str(choose_dtype(args.model, load_config(args.model), find_device())).removeprefix("torch.")
    model = load_model(replace(args.model, torch_dtype=dtype), torch.device("cpu"))  # type: ignore[arg-type]
    check_saves_whole(model)
    target = Path(str(args.output_dir)).expanduser()
    # Written aside first, so that a failed export leaves nothing that looks like a model.
    draft = target.resolve().with_name(f".{target.resolve().name}.{os.getpid()}.partial")
    try:
        _write(draft, args, model, tokenizer)
        _publish(draft, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {target}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(as_text(f"Saved a {dtype} model in {target}\nServe it with: rlft deploy --model {target}"))
    return target


def _write(folder: Path, args: ExportArguments, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    folder.mkdir(parents=True)
    write_model(folder, causal_lm(model), policy_weights(model), tokenizer)
    if isinstance(named := tokenizer.chat_template, dict):  # such as one for chats with tools
        tokenizer.chat_template = {name: serving_template(tokenizer, args.template, name) for name in named}
    else:
        tokenizer.chat_template = serving_template(tokenizer, args.template)
    tokenizer.save_pretrained(folder)
    write_json(folder / ARGS, {**asdict(args.template), "stop_words": args.stop_words})
    if held_out := read_json(Path([*args.model.adapters, args.model.model][0], HELD_OUT)):
        write_json(folder / HELD_OUT, held_out)


def _publish(draft: Path, target: Path) -> None:
    for stale in [path for pattern in STALE for path in target.glob(pattern)]:
        stale.unlink()
    files = (path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    for file in sorted(files, key=lambda file: file.name == "config.json"):
        (target / file).parent.mkdir(exist_ok=True)
        shutil.move(draft / file, target / file)

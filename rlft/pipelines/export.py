"""`rlft export`: a checkpoint as a plain model folder that prompts itself as in training."""

import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedTokenizerBase

from rlft.arguments.export import ExportArguments
from rlft.arguments.templates import serving_template
from rlft.checkpoints.saved import ARGS, HELD_OUT, MANIFEST, checkpoints_in
from rlft.console import as_text, log_to_terminal
from rlft.errors import RunError, UserError
from rlft.files import published, write_json
from rlft.model.loading import load_model, load_tokenizer
from rlft.model.lora import causal_lm
from rlft.model.origin import origin_of
from rlft.model.quantised import why_never_plain
from rlft.model.tensor_files import write_model
from rlft.model.weights import policy_weights
from rlft.pipelines.held_out import recorded_split

# Left from another model, these would be read in place of what the export holds, or as if they described it.
STALE = (
    *("model*.safetensors*", "adapter_config.json", MANIFEST, HELD_OUT, "*processor_config.json", "tekken.json"),
    *("chat_template.json", "additional_chat_templates/*", "special_tokens_map.json", "added_tokens.json"),
)


def run(args: ExportArguments) -> Path:
    log_to_terminal()
    if checkpoints_in(target := Path(str(args.output_dir)).expanduser()):
        raise UserError(f"{target} holds a run, whose records an export would overwrite. Choose another --output_dir.")
    tokenizer = load_tokenizer(args.model)
    model = load_model(args.model, torch.device("cpu"))  # in the precision that this machine trains in
    if reason := why_never_plain(model, origin_of(model).unloaded):
        raise UserError(f"{args.model.model} cannot be exported: {reason}. An adapter loads on it as it is, in peft.")
    try:
        (parent := target.resolve().parent).mkdir(parents=True, exist_ok=True)
        # Written aside first, so that a failed export leaves nothing that looks like a model.
        with TemporaryDirectory(".partial", ".export-", parent) as aside:
            with published(whole := Path(aside, "model")) as draft:
                draft.mkdir()
                _write(draft, args, model, tokenizer)
            _move(whole, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {target}: {error}") from error
    dtype = str(model.dtype).removeprefix("torch.")
    print(as_text(f"Saved a {dtype} model in {target}\nServe it with: rlft deploy --model {target}"))
    return target


def _write(folder: Path, args: ExportArguments, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    write_model(folder, causal_lm(model), policy_weights(model), tokenizer)
    if isinstance(named := tokenizer.chat_template, dict):  # such as one for chats with tools
        tokenizer.chat_template = {name: serving_template(tokenizer, args.template, name) for name in named}
    else:
        tokenizer.chat_template = serving_template(tokenizer, args.template)
    tokenizer.save_pretrained(folder)
    write_json(folder / ARGS, {**asdict(args.template), "stop_words": args.stop_words})
    if split := recorded_split(args.model):
        write_json(folder / HELD_OUT, split.as_json())


def _move(draft: Path, target: Path) -> None:
    for stale in [path for pattern in STALE for path in target.glob(pattern)]:
        stale.unlink()
    files = (path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    for file in sorted(files, key=lambda file: file.name == "config.json"):
        (target / file).parent.mkdir(exist_ok=True)
        shutil.move(draft / file, target / file)

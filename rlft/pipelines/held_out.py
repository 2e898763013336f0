"""What a run inherits about its held-out rows: from the checkpoint that it resumes, or the one that it starts from."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlft.arguments.data import DataArguments
from rlft.arguments.fields import options_of
from rlft.arguments.model import ModelArguments
from rlft.arguments.parsing import parse, to_dict
from rlft.arguments.rlhf import RLHF_TYPES
from rlft.checkpoints.recovery import recover
from rlft.checkpoints.resuming import describe_change
from rlft.checkpoints.saved import ARGS, MANIFEST, Saved
from rlft.data import load_prompts
from rlft.data.examples import Encoder, load_examples
from rlft.data.sources import Source
from rlft.data.split import NO_PAST, Past, Split
from rlft.data.template import Template
from rlft.errors import UserError
from rlft.files import read_json
from rlft.model.loading import load_config, stop_token_ids
from rlft.pipelines.prompting import context_length
from rlft.run.sameness import examples_digest, prompts_digest
from rlft.turns.toolbox import with_tools

logger = logging.getLogger(__name__)

_BY_POSITION = Past(None, is_binding=True)


def past_of(data: DataArguments, model: ModelArguments, tokenizer: Any, source: Saved | None) -> Past:
    return _resumed(data, source) if source else _inherited(data, model, tokenizer)


def replayed(data: DataArguments, model: ModelArguments, tokenizer: Any) -> Past:
    """For scoring the very rows that a checkpoint's run scored. `data` has its tools."""
    folder = folder_of(model)
    saved, now = read_json(folder / ARGS), to_dict(data)
    if any(saved.get(name) != now[name] for name in ("dataset", "val_dataset", "split_dataset_ratio")):
        return _inherited(data, model, tokenizer)
    split = _recorded(folder)
    if split or not data.split_dataset_ratio or (split := _drawn_again(folder, data, model, tokenizer)):
        return Past(split, is_binding=True)
    raise UserError(f"{_unknown(folder)} Restore the data as it was, or give other rows as --val_dataset.")


def check_unrecorded(data: DataArguments, source: Saved, past: Past, digest: str) -> None:
    """Rows that were drawn by position are the same rows only in the same data."""
    if not past.split and data.split_dataset_ratio and digest != source.prompts and not _is_unedited(data, source.path):
        raise UserError(
            f"{_unknown(source.path)} Resume once with the data as it was, which records them; then it may change. "
            "Or give up evaluating on them, with --split_dataset_ratio 0."
        )


def folder_of(model: ModelArguments) -> Path:
    return Path(model.adapters[0] if model.adapters else model.model).expanduser()


def recorded_split(model: ModelArguments) -> Split | None:
    """The adapter's, or under an adapter from elsewhere, its model's."""
    return _recorded(folder_of(model)) or _recorded(Path(model.model).expanduser())


def _resumed(data: DataArguments, source: Saved) -> Past:
    split, ratio = _recorded(source.path), source.options.get("split_dataset_ratio", 0)
    if data.split_dataset_ratio not in (0, ratio):
        change = describe_change("split_dataset_ratio", ratio, data.split_dataset_ratio)
        raise UserError(f"{change} in {source.path}. A run keeps its held-out rows, so it can only change to 0.")
    if (data.split_dataset_ratio, list(data.val_dataset)) == (ratio, source.options.get("val_dataset", [])):
        return Past(split, is_binding=True, next_step=source.step + 1)
    return Past(split or Split(), next_step=source.step + 1)


def _inherited(data: DataArguments, model: ModelArguments, tokenizer: Any) -> Past:
    folder, split = folder_of(model), None
    if _is_unrecorded(folder) and not _recorded(folder):
        saved = read_json(folder / ARGS)
        if saved.get("split_dataset_ratio") or data.split_dataset_ratio:
            # Only files that the user has named are read, and none of the checkpoint's tools is imported.
            is_named = set(saved.get("dataset", ())) <= set(data.dataset) and not saved.get("tools")
            if not (is_named and (split := _drawn_again(folder, data, model, tokenizer))):
                logger.warning("%s If it had the same rows as this job, scores may be too high.", _unknown(folder))
    split = split or recorded_split(model)
    return Past(replace(split, since=0)) if split else NO_PAST


def _is_unrecorded(checkpoint: Path) -> bool:
    manifest = read_json(checkpoint / MANIFEST)
    return "prompts" in manifest and "checksums" not in manifest


def _recorded(checkpoint: Path) -> Split | None:
    """A checkpoint of rlft 0.1 has no record, but its run's folder gains one when it is resumed."""
    return Split.read(checkpoint) or (Split.read(checkpoint.resolve().parent) if _is_unrecorded(checkpoint) else None)


def _unknown(checkpoint: Path) -> str:
    return f"{checkpoint} has no record of its held-out rows, and they cannot be found again in data that differs."


def _drawn_again(checkpoint: Path, given: DataArguments, model: ModelArguments, tokenizer: Any) -> Split | None:
    """The split of a run that recorded none, by reading its data as it did. None if that data has changed."""
    saved, manifest = read_json(checkpoint / ARGS), read_json(checkpoint / MANIFEST)
    method, context = saved.get("rlhf_type", "sft"), context_length(load_config(model))
    with suppress(UserError, KeyError):
        names = options_of(DataArguments).keys() - {"val_dataset"}
        written = recover({"model": str(checkpoint)}, names)
        data = parse(DataArguments, {name: written[name] for name in names & written.keys()})
        data = with_tools(replace(data, prompt_format=given.prompt_format), saved.get("tools") or ())
        if method in RLHF_TYPES:
            engine = min(context, saved.get("vllm_max_model_len") or context)
            prompts, _ = load_prompts(data, tokenizer, engine - saved["max_completion_length"], _BY_POSITION)
            batch = manifest["batch"]["rollout_rows"] // saved["num_generations"]
            split, digest = prompts.split, prompts_digest(prompts, data, batch)
        else:
            stops, limit = stop_token_ids(model, tokenizer), min(context, data.max_length or context)
            encoder = Encoder(Template(data, tokenizer), stops, limit, saved.get("loss_scale") == "default")
            encode = {"dpo": encoder.dpo, "kto": encoder.kto, "rm": encoder.rm}.get(method, encoder.sft)
            rows, _ = load_examples(data, encoder, encode, _BY_POSITION)
            split, digest = rows.split, examples_digest(rows, data)
        if digest == manifest["prompts"] or _is_unedited(data, checkpoint):
            return replace(split, by_position=False)
    return None


def _is_unedited(data: DataArguments, checkpoint: Path) -> bool:
    """The digest is of tokens, which also change with a template that writes the date. This asks the files instead.

    They must be older than the run, whose start TensorBoard puts in a file's name, where copying keeps it.
    """
    run = checkpoint.resolve().parent
    starts = [int(match[1]) for path in run.glob("runs/*") if (match := re.search(r"tfevents\.(\d+)", path.name))]
    paths = [Path(Source.parse(spec).name).expanduser() for spec in data.dataset]
    is_same = list(data.dataset) == read_json(checkpoint / ARGS).get("dataset")
    return is_same and bool(starts) and all(path.is_file() and path.stat().st_ctime < min(starts) for path in paths)

"""Recovers from a checkpoint how its model was prompted, for the commands that use a trained model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlft.arguments.data import TemplateArguments, Verbatim, names_a_file
from rlft.errors import UserError
from rlft.run.saved import read_json

# trust_remote_code is not among these: a checkpoint never decides to run code.
PROMPTING = ("system", "use_chat_template", "enable_thinking", "chat_template_kwargs", "stop_words")
QUANTISATION = ("quant_method", "quant_bits", "bnb_4bit_quant_type")
_OTHER_WEIGHTS = ("teacher_model", "teacher_adapters", "ref_model", "ref_adapters", "reward_model")
_PLAIN_TEXT = "{{ messages | map(attribute='content') | join('\\n\\n') }}"


def recover(written: Mapping[str, Any], names: Iterable[str] = PROMPTING) -> dict[str, Any]:
    """The options as written, over those of `names` that the checkpoint in --adapters or --model was trained with.

    Either flag takes a checkpoint or a run's folder. In the result, `model` has whole weights and `adapters` a LoRA.
    """
    options = {name: _in_place_of_runs(value) if name in _OTHER_WEIGHTS else value for name, value in written.items()}
    adapters = options.get("adapters") or []
    adapters = [adapters] if isinstance(adapters, str | Path) else list(adapters)
    model = options.get("model")
    model = model[0] if isinstance(model, list | tuple) and len(model) == 1 else model
    given = adapters[0] if adapters else model
    if len(adapters) > 1 or not isinstance(given, str | Path):
        return options  # the usual checks say what is wrong

    folder = _checkpoint_folder(Path(given).expanduser())
    saved = read_json(folder / "args.json")
    wanted = (name for name in names if name not in options and saved.get(name) is not None)
    recovered = as_recorded({name: saved[name] for name in wanted}, folder / "args.json")
    if (folder / "adapter_config.json").is_file():
        if not (adapters and model):
            base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
            options["model"] = saved.get("model") or base
            recovered["model_revision"] = saved.get("model_revision")
        options["adapters"] = [str(folder)]
    elif (folder / "config.json").is_file():
        if adapters and model:
            raise UserError(f"{given} is a whole model, not an adapter. Give it as --model, without --adapters.")
        options |= {"model": str(folder), "adapters": []}
    elif adapters and not model:
        raise UserError(f"--adapters {given}: no checkpoint is there. For an adapter on the hub, also give --model.")
    return {name: value for name, value in recovered.items() if value is not None} | options


def as_recorded(options: dict[str, Any], source: str | Path) -> dict[str, Any]:
    """Options from a run's args.json, which may be someone else's: a prompt in it is text, and never a file to read."""
    if isinstance(rubric := options.get("judge_prompt"), str) and names_a_file(rubric):
        raise UserError(
            f"{source} names the file {rubric} as its judge_prompt, and rlft reads no file that a checkpoint names. "
            "Put the rubric's text there in its place."
        )
    texts = (name for name in ("system", "judge_prompt") if isinstance(options.get(name), str))
    return options | {name: Verbatim(options[name]) for name in texts}


def _in_place_of_runs(given: Any) -> Any:
    """A run's folder stands for its last checkpoint."""
    if isinstance(given, list | tuple):
        return [_in_place_of_runs(each) for each in given]
    if isinstance(given, str | Path) and given and (path := Path(given).expanduser()) != _checkpoint_folder(path):
        return str(_checkpoint_folder(path))
    return given


def _checkpoint_folder(path: Path) -> Path:
    if (path / "last").is_dir():
        return path / "last"
    runs = sorted(path.glob("v*/last"), key=lambda link: link.lstat().st_mtime)
    if runs and not (path / "config.json").exists():
        raise UserError(f"{path} holds one folder per run. Name a run; the latest is {runs[-1].parent}.")
    return path


def serving_template(tokenizer: Any, data: TemplateArguments, name: str | None = None) -> str:
    """A chat template with which any server prompts the model as in training. A request can still override it."""
    if data.use_chat_template and tokenizer.chat_template:
        template = tokenizer.get_chat_template(name)
    else:
        template = "{{ bos_token }}" * adds_bos(tokenizer) + _PLAIN_TEXT
    # Jinja reads Python's literals, so repr() keeps the user's text from being taken as template code.
    defaults = [
        f"{{% if {key} is not defined %}}{{% set {key} = {value!r} %}}{{% endif %}}"
        for key, value in data.variables.items()
        if key.isidentifier()
    ]
    if data.system:
        system = [{"role": "system", "content": data.system}]
        defaults.append(
            f"{{% if messages[0].role != 'system' %}}{{% set messages = {system!r} + messages %}}{{% endif %}}"
        )
    # The empty expression keeps trim_blocks from eating a first newline, and a server from taking text for a path.
    return "".join(defaults) + "{{ '' }}" * (not template.lstrip(" \t").startswith("{")) + template


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("x")[:1] == [tokenizer.bos_token_id]

"""The options that a job takes from the checkpoint in --model or --adapters, such as how its model was prompted."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlft.arguments.export import ExportArguments
from rlft.arguments.fields import Arguments, options_of
from rlft.arguments.infer import InferArguments
from rlft.arguments.training import TrainingArguments
from rlft.arguments.values import Verbatim, names_a_file, read_value
from rlft.errors import UserError
from rlft.files import read_json

# trust_remote_code is not among these: a checkpoint never decides to run code.
PROMPTING = ("system", "use_chat_template", "enable_thinking", "chat_template_kwargs", "stop_words")
QUANTISATION = ("quant_method", "quant_bits", "bnb_4bit_quant_type")
_OTHER_WEIGHTS = ("teacher_model", "teacher_adapters", "ref_model", "ref_adapters", "reward_model")

# What the user gives for one of these replaces the checkpoint's choice for all of them.
_CHOICES = (
    ({"dataset", "val_dataset"}, {"split_dataset_ratio"}),
    ({"reward_funcs"}, {"reward_weights"}),
    ({"tools", "multi_turn_scheduler", "gym_env"}, {"use_gym_env"}),
)


def recovered(job: type[Arguments], written: dict[str, Any]) -> dict[str, Any]:
    """A job's options as written, with those that it takes from its checkpoint."""
    names = [name for name in PROMPTING if name in options_of(job)]
    if job is ExportArguments:
        names.append("torch_dtype")
    elif job is InferArguments:
        names += ["max_completion_length", *_evaluation(written)]
    options = recover(written, names)
    if "num_generations_eval" in options.keys() - written.keys():
        options["num_samples"] = options.pop("num_generations_eval")
    is_used_as_trained = options.get("adapters") and not issubclass(job, TrainingArguments)
    return recover(options, QUANTISATION) if is_used_as_trained else options


def _evaluation(written: dict[str, Any]) -> set[str]:
    """What --load_data_args takes from the run. It is the only way in which a checkpoint names code to run."""
    declared = options_of(InferArguments)

    def value(name: str) -> Any:
        with suppress(ValueError):  # reported with the other mistakes
            return read_value(declared[name], written.get(name))

    if not value("load_data_args"):
        return set()
    names = {"torch_dtype", *(name for name, option in declared.items() if option.path not in ((), ("model",)))}
    if value("temperature") != 0 and "num_samples" not in written:  # greedy sampling has only one reply to give
        names.add("num_generations_eval")
    return names.difference(*(leading | others for leading, others in _CHOICES if leading & written.keys()))


def recover(written: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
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
    taken = as_recorded({name: saved[name] for name in wanted}, folder / "args.json")
    if (folder / "adapter_config.json").is_file():
        if not (adapters and model):
            base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
            options["model"] = saved.get("model") or base
            taken["model_revision"] = saved.get("model_revision")
        options["adapters"] = [str(folder)]
    elif (folder / "config.json").is_file():
        if adapters and model:
            raise UserError(f"{given} is a whole model, not an adapter. Give it as --model, without --adapters.")
        options |= {"model": str(folder), "adapters": []}
    elif adapters and not model:
        raise UserError(f"--adapters {given}: no checkpoint is there. For an adapter on the hub, also give --model.")
    return {name: value for name, value in taken.items() if value is not None} | options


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

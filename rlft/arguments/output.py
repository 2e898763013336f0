"""What a run evaluates, logs and saves."""

from dataclasses import dataclass
from typing import Literal

from rlft.arguments.fields import Group, option

Strategy = Literal["no", "steps", "epoch"]


@dataclass(frozen=True, kw_only=True)
class EvaluationArguments(Group):
    """Evaluation"""

    eval_strategy: Strategy | None = option(
        None,
        "When to evaluate between the first and last evaluation; `no` skips those too. Default: as often as saving.",
    )
    eval_steps: int | None = option(None, "Steps between evaluations. Default: save_steps.", at_least=1)
    num_generations_eval: int | None = option(
        None, "Completions per held-out prompt. Default: num_generations.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class OutputArguments(Group):
    """Output"""

    output_dir: str | None = option(None, "Folder for the run. Default: output/<model name>.")
    add_version: bool = option(True, "Put the run in a new v<N>-<date> subfolder of output_dir.")
    logging_steps: int = option(5, "Steps between log lines. The first and last step are always logged.", at_least=1)
    log_completions: bool = option(True, "Write every completion to completions.jsonl.")
    report_to: tuple[Literal["tensorboard", "wandb", "swanlab", "none"], ...] = option(
        ("tensorboard",), "Dashboards that get the metrics."
    )
    run_name: str | None = option(None, "Name of the run in dashboards. Default: its folder.")
    save_strategy: Strategy = option("steps", "When to save a checkpoint. One is always saved at the end.")
    save_steps: int = option(500, "Steps between checkpoints.", at_least=1)

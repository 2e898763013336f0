"""What a run evaluates, logs and saves."""

from dataclasses import replace
from pathlib import PurePath
from typing import Literal, Self

from rlft.arguments.fields import Arguments, option
from rlft.arguments.grpo import LARGEST_GROUP

Strategy = Literal["no", "steps", "epoch"]


class EvaluationArguments(Arguments):
    """Evaluation"""

    eval_strategy: Strategy | None = option(
        None,
        "When to evaluate between the first and last evaluation; `no` skips those too. Default: as often as saving.",
    )
    eval_steps: int | None = option(
        None, "Steps between evaluations. Default: save_steps.", at_least=1, only_if={"eval_strategy": ("steps",)}
    )
    num_generations_eval: int | None = option(
        None, "Completions per held-out prompt. Default: num_generations.", at_least=1, at_most=LARGEST_GROUP
    )

    def beside(self, output: "OutputArguments") -> Self:
        """The strategy stays None if nothing is evaluated between the first and the last evaluation."""
        strategy = self.eval_strategy
        if strategy is None and (self.eval_steps or output.save_strategy != "no"):
            strategy = "steps" if self.eval_steps else output.save_strategy
        steps = self.eval_steps or (output.save_steps if strategy == "steps" else None)
        return replace(self, eval_strategy=strategy, eval_steps=steps)


class OutputArguments(Arguments):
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

    def for_model(self, model: str) -> Self:
        return replace(self, output_dir=self.output_dir or f"output/{PurePath(model).name}")


class CheckpointArguments(Arguments):
    """Checkpoints"""

    resume_from_checkpoint: str | None = option(
        None, "A checkpoint or a run to go on from, or `auto` for the newest in output_dir, if it has any."
    )
    save_total_limit: int | None = option(
        None, "The most checkpoints to keep. The last and the best always stay. Default: all.", at_least=1
    )
    save_only_model: bool = option(False, "Save only the weights, which cannot be resumed, unless the run is stopped.")

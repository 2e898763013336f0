"""The options of offline training, on written replies: `rlft sft`, and `rlft rlhf` with dpo, kto or rm."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from rlft.arguments.batch import MOST_ROWS, too_many_rows
from rlft.arguments.data import DataArguments
from rlft.arguments.distributed import LayoutArguments
from rlft.arguments.fields import Arguments, option, options_of
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.optimization import MOST_EPOCHS, OptimizationArguments, PerformanceArguments
from rlft.arguments.output import CheckpointArguments, EvaluationArguments, OutputArguments
from rlft.arguments.rlhf import RLHF_TYPES, RLHFArguments
from rlft.arguments.swift import is_empty
from rlft.arguments.training import TrainingArguments
from rlft.arguments.versions import version_problems
from rlft.arguments.world import world_size

# Options of other methods that would not change what is learned.
_HARMLESS = ("use_liger_kernel", "padding_free", "per_device_eval_batch_size")


class OfflineData(DataArguments):
    """Data"""

    strict: bool = option(True, "Stop at an unusable row. With false, skip and count such rows.")
    max_length: int | None = option(
        None, "The most tokens in a row; longer ones are dropped and counted. Default: the model's context.", at_least=1
    )


class OfflineOptimization(OptimizationArguments):
    """Optimisation"""

    per_device_train_batch_size: int | None = option(
        None, "Rows per device in one micro-batch. Default: 1, or 2 for kto.", at_least=1
    )
    num_train_epochs: float = option(3.0, "Passes over the rows.", above=0, at_most=MOST_EPOCHS)
    seed: int = option(42, "Seed of new weights.", at_least=0, at_most=2**32 - 1)


# In these two, a ClassVar takes an inherited option away.
class OfflineEvaluation(EvaluationArguments):
    """Evaluation"""

    num_generations_eval: ClassVar[None] = None  # type: ignore[misc]


class OfflineOutput(OutputArguments):
    """Output"""

    log_completions: ClassVar[bool] = False  # type: ignore[misc]


class OfflineArguments(TrainingArguments):
    """What these methods share."""

    method: ClassVar[str]
    smallest_batch: ClassVar[int] = 1
    implied: ClassVar[dict[str, str]] = {}  # ms-swift's flags, with the values that the method has anyway

    model: ModelArguments
    tuner: TunerArguments
    data: OfflineData
    optimization: OfflineOptimization
    distributed: LayoutArguments
    evaluation: OfflineEvaluation
    output: OfflineOutput
    checkpoint: CheckpointArguments

    dry_run: bool = option(False, "Check the data and show the first row as it is trained, then stop.")
    ignore_args_error: bool = option(False, "Give a notice for an unknown option, instead of an error.")

    @classmethod
    def foreign(cls, flags: dict[str, Any]) -> tuple[list[str], list[str], dict[str, Any]]:
        notices, refusals, others = [], [], {}
        for name, value in flags.items():
            if name in cls.implied and value == cls.implied[name]:
                continue
            owner = next((method for method in TRAINING_JOBS if _takes(method, name)), None)
            if not owner:
                others[name] = value
            elif name in _HARMLESS:
                notices.append(f"--{name} has no effect on {cls.method}.")
            elif name == "rlhf_type":
                refusals.append("--rlhf_type is an option of `rlft rlhf`, and this is `rlft sft`.")
            elif is_empty(value):
                continue
            elif name == "ref_adapters" and cls.method in ("dpo", "kto"):
                refusals.append(f"{cls.method}'s reference is --model with its --adapters. Drop --ref_adapters.")
            else:
                refusals.append(f"--{name} is not available for {cls.method}. It is an option of {owner}.")
        return notices, refusals, others

    @property
    def step_rows(self) -> int:
        sizes = self.optimization
        return (sizes.per_device_train_batch_size or 1) * (sizes.gradient_accumulation_steps or 1) * world_size()

    @property
    def step_shape(self) -> dict[str, int]:
        return {"step_rows": self.step_rows}

    def batched(self, step_rows: int) -> Self:
        rows = self.optimization.per_device_train_batch_size or self.smallest_batch
        return replace(self, optimization=self.optimization.accumulating(step_rows, rows, world_size()))

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.step_rows > MOST_ROWS:
            yield too_many_rows(self.step_rows)


class SFTArguments(OfflineArguments):
    """Supervised fine-tuning"""

    method = "sft"
    needs_reference = False

    performance: PerformanceArguments
    loss_scale: Literal["default", "last_round"] = option("default", "Train every reply in a row, or only the last.")


class TRLArguments(Arguments):
    """Speed and memory"""

    gradient_checkpointing: bool = option(True, "Recompute activations to save memory.")
    per_device_eval_batch_size: int | None = option(
        None, "Held-out rows per device at a time. Default: as in training.", at_least=1
    )

    def problems(self) -> Iterator[str]:
        yield from version_problems("trl")


class PreferenceArguments(OfflineArguments):
    """What the methods on TRL's trainers share."""

    performance: TRLArguments

    def resolved(self) -> Self:
        job = super().resolved()
        rows = self.performance.per_device_eval_batch_size or job.optimization.per_device_train_batch_size
        return replace(job, performance=replace(self.performance, per_device_eval_batch_size=rows))


class DPOArguments(PreferenceArguments):
    """DPO"""

    method = "dpo"
    implied: ClassVar = {"loss_scale": "last_round"}

    rlhf_type: Literal["dpo"] = option("dpo", "Prefer each chosen reply to its rejected one.")
    beta: float = option(0.1, "How closely the model is held to the one that the run began with.", above=0)
    loss_type: Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "apo_zero", "apo_down"] = option(
        "sigmoid", "TRL's loss of this name."
    )
    rpo_alpha: float | None = option(None, "Weight of an added supervised loss on the chosen reply.", at_least=0)


class KTOArguments(PreferenceArguments):
    """KTO"""

    method = "kto"
    implied: ClassVar = {"loss_scale": "last_round", "loss_type": "kto"}
    smallest_batch = 2

    rlhf_type: Literal["kto"] = option("kto", "Learn from replies that are each labelled good or bad.")
    beta: float = option(0.1, "How closely the model is held to the one that the run began with.", above=0)
    desirable_weight: float = option(1.0, "Weight of the rows labelled true.", at_least=0)
    undesirable_weight: float = option(1.0, "Weight of the rows labelled false.", at_least=0)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, group in (("train", self.optimization), ("eval", self.performance)):
            if getattr(group, flag := f"per_device_{name}_batch_size") == 1:
                yield f"kto pairs each prompt with another row's reply, so --{flag} must be at least 2."
                break

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if not self.data.dataset_shuffle:
            yield "kto shuffles its training rows once, by --data_seed, even with --dataset_shuffle false."


class RMArguments(PreferenceArguments):
    """Reward model"""

    method = "rm"
    implied: ClassVar = {"loss_scale": "last_round", "task_type": "seq_cls"}

    rlhf_type: Literal["rm"] = option("rm", "Train a classifier that scores chosen replies above rejected ones.")
    center_rewards_coefficient: float | None = option(None, "Weight of a term that centres scores on 0.", at_least=0)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.model.adapters:
            yield "rm cannot start from --adapters. Merge the adapter with `rlft export`, and give that as --model."
        if self.model.quant_method:
            yield "--quant_method is not available for rm, whose checkpoints hold the whole model."


PREFERENCE_JOBS: dict[str, type[Arguments]] = {job.method: job for job in (DPOArguments, KTOArguments, RMArguments)}
TRAINING_JOBS: dict[str, type[Arguments]] = {
    **dict.fromkeys(RLHF_TYPES, RLHFArguments),
    "sft": SFTArguments,
    **PREFERENCE_JOBS,
}


def rlhf_job(written: Mapping[str, Any]) -> type[Arguments]:
    """The job that `rlft rlhf` runs for these options."""
    return PREFERENCE_JOBS.get(str(written.get("rlhf_type", written.get("rlhf-type"))), RLHFArguments)


def _takes(method: str, flag: str) -> bool:
    return any(
        flag in (name, *each.spec.aliases) and method in each.condition.get("rlhf_type", (method,))
        for name, each in options_of(TRAINING_JOBS[method]).items()
    )

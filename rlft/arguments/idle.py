"""Options of a training job that have no effect, for a reason that `only_if` cannot state."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from rlft.arguments.model import TunerArguments

if TYPE_CHECKING:
    from rlft.arguments.offline import OfflineArguments
    from rlft.arguments.rlhf import RLHFArguments


def idle_notices(job: "RLHFArguments | OfflineArguments") -> Iterator[str]:
    if job.model.adapters and job.tuner.tuner_type == "lora" and job.tuner != TunerArguments():
        yield "The LoRA options have no effect here: --adapters keeps its own rank, alpha and target modules."
    if job.data.val_dataset or job.data.split_dataset_ratio or job.evaluation.eval_strategy == "no":
        return
    if job.evaluation != replace(job, evaluation=type(job.evaluation)()).resolved().evaluation:  # type: ignore[arg-type]
        yield "The evaluation options have no effect here: they need --val_dataset or --split_dataset_ratio."

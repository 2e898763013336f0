"""What the options of every training method share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from rlft.arguments.data import DataArguments
from rlft.arguments.distributed import Layout, LayoutArguments
from rlft.arguments.fields import Arguments
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.optimization import STEP_ROWS, OptimizationArguments
from rlft.arguments.output import CheckpointArguments, EvaluationArguments, OutputArguments
from rlft.arguments.world import world_size


class TrainingArguments(Arguments):
    """A job that trains."""

    if TYPE_CHECKING:  # each job declares these groups itself, in the order of its help
        model: ModelArguments
        tuner: TunerArguments
        data: DataArguments
        optimization: OptimizationArguments
        distributed: LayoutArguments
        evaluation: EvaluationArguments
        output: OutputArguments
        checkpoint: CheckpointArguments

    @property
    def step_shape(self) -> dict[str, int]:
        """The sizes that the gradient depends on."""
        raise NotImplementedError

    def batched(self, step_rows: int) -> Self:
        """Fill in the batch sizes that were not given. A method with a default size of step takes `step_rows`."""
        raise NotImplementedError

    @property
    def layout(self) -> Layout:
        return self.distributed.layout(world_size(), lora=self.tuner.tuner_type == "lora")

    def resolved(self) -> Self:
        job = self.batched(STEP_ROWS)
        return replace(
            job,
            optimization=job.optimization.for_tuner(self.tuner.tuner_type),
            evaluation=self.evaluation.beside(self.output),
            output=self.output.for_model(self.model.model),
        )

    def problems(self) -> Iterator[str]:
        if not self.data.dataset:
            yield "--dataset is required: a file, a folder or a hub id with the rows to train on."
        if self.model.quant_method and self.tuner.tuner_type != "lora":
            yield f"--quant_method {self.model.quant_method} freezes the weights, so it needs --tuner_type lora."
        if self.model.quant_method and self.layout.sharded:
            yield "FSDP2 cannot shard the weights of --quant_method. Drop that, or --fsdp and --deepspeed."

    def notices(self) -> Iterator[str]:
        if self.model.adapters and self.tuner.tuner_type == "lora" and self.tuner != TunerArguments():
            yield "The LoRA options have no effect here: --adapters keeps its own rank, alpha and target modules."
        if self.data.val_dataset or self.data.split_dataset_ratio or self.evaluation.eval_strategy == "no":
            return
        if self.evaluation != replace(self, evaluation=type(self.evaluation)()).resolved().evaluation:
            yield "The evaluation options have no effect here: they need --val_dataset or --split_dataset_ratio."

"""The model that a student learns from: a frozen one, the base of its adapter, or the student itself."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from peft import PeftModel
from torch import nn

from rlft.arguments.model import ModelArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.transformers.micro_batches import Passes, T, Work
from rlft.loss import LossOutput, States, divergence_loss
from rlft.model.loading import load_model
from rlft.model.lora import TRAINED, causal_lm, merged
from rlft.model.memory import LOSS_WORKSPACE
from rlft.model.policy import Policy, Reader
from rlft.model.sharding import gathered_bytes, reshard
from rlft.trainer.rows import Row


def teacher_source(args: RLHFArguments) -> ModelArguments | None:
    """What to load, or None if the policy's own model serves."""
    own, named = args.model, args.distillation
    is_base = (named.teacher_model, named.teacher_model_revision) == (own.model, own.model_revision)
    if not named.teacher_model or (is_base and args.tuner.tuner_type == "lora" and not named.teacher_adapters):
        return None
    origin = dict(model=named.teacher_model, model_revision=named.teacher_model_revision, template=None)
    return replace(own, adapters=named.teacher_adapters, quant_method=None, **origin)  # type: ignore[arg-type]


def load_teacher(args: RLHFArguments, model: nn.Module, device: torch.device) -> tuple[nn.Module, str | None]:
    """The teacher's model and its adapter."""
    if (source := teacher_source(args)) is None:
        return model, None if args.distillation.teacher_model else TRAINED
    dtype = str(causal_lm(model).dtype).removeprefix("torch.")
    teacher = merged(load_model(replace(source, torch_dtype=dtype), device))  # type: ignore[arg-type]
    return teacher, TRAINED if isinstance(teacher, PeftModel) else None


class Teacher:
    def __init__(self, policy: Policy, student: Passes, args: RLHFArguments) -> None:
        # A larger model of a family often has more padding rows, which no token uses.
        policy.output_layer = replace(policy.output_layer, vocabulary=student.policy.output_layer.vocabulary)
        self.policy, self.temperature = policy, args.sampling.temperature
        self.beta = args.objective.beta if args.rlhf_type == "gkd" else 1.0  # GRPO's signal descends the reverse KL
        self.alone = Passes(policy, student.performance, student.optimizer)
        self.with_student = PairedPasses(student, policy)

    def divergence_of(self, rows: Sequence[Row], weight: float = 1.0) -> Reader[LossOutput]:
        """Run the teacher over one pass, and return the loss that the student's pass must call."""
        teacher = self.policy.read([row.for_teacher() for row in rows], lambda hidden, head, _: States(hidden, head))
        return lambda hidden, head, targets: divergence_loss(
            States(hidden, head), teacher, targets, self.temperature, self.beta, weight
        )

    def mean_divergence(self, rows: Sequence[Row]) -> float:
        """Per token, on every rank."""
        student = self.with_student

        def work(passes: list[list[Row]], idle: list[list[Row]], _: bool) -> list[float]:
            outputs = (student.policy.read(part, self.divergence_of(part)) for part in passes + idle)
            return [output.loss.item() for output in outputs][: len(passes)]

        total = sum(student.mesh.gather(student.run(rows, work, training=False)))
        return total / (sum(row.loss_tokens for row in rows) or torch.nan)


class PairedPasses(Passes):
    """The student's passes, each of which follows the teacher's over the same completions."""

    def __init__(self, student: Passes, teacher: Policy) -> None:
        super().__init__(student.policy, student.performance, student.optimizer)
        self.teacher = teacher
        self.reserved_bytes += LOSS_WORKSPACE
        if teacher.model is not self.policy.model:
            self.reserved_bytes += gathered_bytes(teacher.model, self.mesh.layout)

    def run(self, rows: Sequence[Row], work: Work[T], training: bool) -> T:
        result = super().run(rows, work, training)
        reshard(self.teacher.lm)
        return result

    def _split(self, rows: list[Row], bytes_per_token: int) -> list[list[Row]]:
        """By the longer of each row's two prompts."""
        own = {max(row, row.for_teacher(), key=len): row for row in rows}
        return [[own[view] for view in part] for part in super()._split(list(own), bytes_per_token)]

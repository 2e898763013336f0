"""The options of `rlft rlhf`, and the checks that span its groups."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rlft.arguments.batch import BatchPlan, batch_problems, plan_batch
from rlft.arguments.checkpoint import recover
from rlft.arguments.data import DataArguments
from rlft.arguments.distillation import GKD_DEFAULTS, DistillationArguments, method_problems
from rlft.arguments.distributed import DistributedArguments, Layout
from rlft.arguments.engine import EngineArguments
from rlft.arguments.fields import Arguments, option
from rlft.arguments.grpo import GRPOArguments, SamplingArguments
from rlft.arguments.idle import idle_notices
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.optimization import STEP_ROWS, OptimizationArguments, PerformanceArguments
from rlft.arguments.output import EvaluationArguments, OutputArguments
from rlft.arguments.parsing import refuse
from rlft.arguments.resuming import CheckpointArguments, fits, resume_notices, resume_problems, step_shape
from rlft.arguments.reward import RewardArguments
from rlft.arguments.turns import TurnArguments
from rlft.arguments.values import hint_for_choice, join_words
from rlft.arguments.versions import version_problems
from rlft.arguments.world import world_size
from rlft.errors import UserError
from rlft.objectives import OBJECTIVES
from rlft.run.saved import Saved

RLHF_TYPES = ("grpo", "gkd")
ALL_TYPES = [*RLHF_TYPES, "dpo", "kto", "rm"]  # those three are jobs of their own, in offline.py
OTHER_SWIFT_TYPES = ("orpo", "simpo", "cpo", "ppo")


@dataclass(frozen=True, kw_only=True)
class RLHFArguments(Arguments):
    """Job"""

    rlhf_type: str = option(
        "grpo", f"The training method: {join_words(ALL_TYPES, 'or')}. Give it with --help to see that method's options."
    )
    dry_run: bool = option(False, "Check the data, the rewards and the plan without loading the weights, then stop.")
    ignore_args_error: bool = option(False, "Give a notice for an unknown option, instead of an error.")

    model: ModelArguments
    tuner: TunerArguments
    data: DataArguments
    reward: RewardArguments
    optimization: OptimizationArguments
    performance: PerformanceArguments
    distributed: DistributedArguments
    grpo: GRPOArguments
    sampling: SamplingArguments
    turns: TurnArguments
    objective: ObjectiveArguments
    distillation: DistillationArguments
    engine: EngineArguments
    evaluation: EvaluationArguments
    output: OutputArguments
    checkpoint: CheckpointArguments

    @classmethod
    def recovered(cls, written: dict[str, Any]) -> dict[str, Any]:
        return recover(GKD_DEFAULTS | written if written.get("rlhf_type") == "gkd" else written)

    @property
    def asks_for_teacher(self) -> bool:
        """A `teacher_prompt` column can also bring one into GRPO."""
        return self.rlhf_type == "gkd" or bool(self.distillation.teacher_model or self.distillation.teacher_kl_coef)

    @property
    def needs_reference(self) -> bool:
        return self.rlhf_type == "grpo" and self.objective.beta != 0

    @property
    def batch(self) -> BatchPlan:
        return replace(self._plan, world_size=world_size())

    @property
    def _plan(self) -> BatchPlan:
        return plan_batch(self.optimization, self.grpo, self.distributed.batch_devices or world_size())

    @property
    def step_shape(self) -> dict[str, int]:
        objective = OBJECTIVES.get(self.objective.loss_type)
        return step_shape(self._plan, objective is not None and objective.normalizer == "micro_batch_tokens")

    @property
    def layout(self) -> Layout:
        return self.distributed.layout(world_size(), lora=self.tuner.tuner_type == "lora")

    def resume_source(self) -> Saved | None:
        return self.checkpoint.source(str(self.output.output_dir))

    def resolved(self) -> Self:
        return replace(self, output=self.output.for_model(self.model.model))._with_batch()._with_defaults()

    def _with_batch(self) -> Self:
        """A run that goes on with its old options keeps its batch, on any number of ranks."""
        saved, devices = resumed(self), self.distributed.batch_devices
        if not devices and saved and isinstance(before := saved.options.get("batch_devices"), int):
            as_before = self._on_devices(max(1, before), saved)
            if fits(saved, as_before.step_shape):
                return as_before
        return self._on_devices(devices or world_size(), saved)

    def _on_devices(self, devices: int, saved: Saved | None) -> Self:
        job = replace(self, distributed=replace(self.distributed, batch_devices=devices))
        rows = default_step_rows(saved) if self.rlhf_type == "gkd" else 1
        return replace(job, optimization=self.optimization.accumulating(rows, job._plan.device_rows, devices))

    def _with_defaults(self) -> Self:
        batch = self.batch
        return replace(
            self,
            optimization=self.optimization.for_tuner(self.tuner.tuner_type),
            grpo=replace(
                self.grpo,
                steps_per_generation=self.grpo.steps_per_generation or batch.rollout_rows // batch.micro_batch_rows,
                generation_batch_size=batch.rollout_rows,
            ),
            data=replace(self.data, max_length=self.data.max_length or self.turns.default_max_length(self.sampling)),
            reward=replace(self.reward, reward_funcs=self.turns.with_gym_reward(self.reward.reward_funcs)),
            evaluation=replace(
                self.evaluation.beside(self.output),
                num_generations_eval=self.evaluation.num_generations_eval or self.grpo.num_generations,
            ),
        )

    def undecided(self) -> tuple[str, ...]:
        return () if self.objective.loss_type in OBJECTIVES else ("loss_type",)

    def problems(self) -> Iterator[str]:
        if self.rlhf_type in OTHER_SWIFT_TYPES:
            yield f"--rlhf_type {self.rlhf_type} is not supported. rlft trains with {join_words(ALL_TYPES, 'or')}."
        elif self.rlhf_type not in RLHF_TYPES:
            yield _not_a_choice("rlhf_type", self.rlhf_type, ALL_TYPES)
        if not self.data.dataset:
            yield "--dataset is required: a file, a folder or a hub id with the prompts."
        if not (self.reward.reward_funcs or self.reward.reward_model or self.asks_for_teacher):
            yield "GRPO needs a reward. Give --reward_funcs, such as `accuracy`, or --reward_model."
        if not self.reward.external_plugins:
            yield from _loss_type_problems(self.objective.loss_type)
        yield from method_problems(self)
        yield from batch_problems(self._plan, self.grpo)
        yield from resume_problems(self)
        if self.grpo.async_generate:
            yield from self.engine.async_problems()
        if self.grpo.async_generate and self.turns.enabled:
            yield "--async_generate only samples single turns. Drop it to use tools, a scheduler or an environment."
        yield from self.tuner.problems_with(self.model)
        yield from self.distributed.problems_with(self.model, self.layout)
        yield from version_problems("trl")
        if self.objective.use_liger_loss:
            yield from version_problems("liger-kernel", needed_by="use_liger_loss")
        elif self.performance.use_liger_kernel:
            yield from version_problems("liger-kernel")

    def notices(self) -> Iterator[str]:
        yield from resume_notices(self)
        yield from idle_notices(self)
        if not self.needs_reference and (self.grpo.ref_model or self.grpo.ref_adapters or self.grpo.sync_ref_model):
            yield "--ref_model, --ref_adapters and --sync_ref_model have no effect here: they need --beta above 0."
        if self.rlhf_type == "grpo" and self.grpo.num_generations == 1 and self.reward.reward_funcs:
            yield "With --num_generations 1 the rewards give no advantage, so they are only measured."
        if (devices := self.distributed.batch_devices) != world_size():
            yield f"A step has {self.batch.step_rows} completions, as on {devices} device(s): see --batch_devices."


def resumed(job: Any) -> Saved | None:
    """The checkpoint that a training job goes on from, while its options are still unchecked."""
    with suppress(UserError):  # `problems` reports it
        return job.resume_source()
    return None


def default_step_rows(saved: Saved | None) -> int:
    return saved.batch.get("step_rows", STEP_ROWS) if saved else STEP_ROWS


def check_loss_type(args: RLHFArguments) -> None:
    """A plugin can register an objective, so a job with plugins is checked again once they are loaded."""
    refuse(list(_loss_type_problems(args.objective.loss_type)))


def _loss_type_problems(loss_type: str) -> Iterator[str]:
    if loss_type not in OBJECTIVES:
        yield _not_a_choice("loss_type", loss_type, list(OBJECTIVES))


def _not_a_choice(name: str, value: str, choices: list[str]) -> str:
    return f"--{name} takes {join_words(choices, 'or')}, not {value!r}.{hint_for_choice(value, choices)}"

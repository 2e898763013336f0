"""The options of `rlft rlhf`, and the checks that span its groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self

from rlft.arguments.batch import BatchPlan, batch_problems, plan_batch
from rlft.arguments.data import DataArguments
from rlft.arguments.engine import EngineArguments
from rlft.arguments.fields import Group, option
from rlft.arguments.grpo import GRPOArguments, SamplingArguments
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.optimization import OptimizationArguments, PerformanceArguments
from rlft.arguments.output import EvaluationArguments, OutputArguments
from rlft.arguments.parsing import refuse
from rlft.arguments.reward import RewardArguments
from rlft.arguments.values import did_you_mean, join_words
from rlft.arguments.versions import version_problems
from rlft.arguments.world import world_size
from rlft.objectives import OBJECTIVES

RLHF_TYPES = ("grpo",)
OTHER_SWIFT_TYPES = ("dpo", "orpo", "simpo", "kto", "cpo", "rm", "ppo", "gkd")
LEARNING_RATES = {"lora": 1e-4, "full": 1e-5}


@dataclass(frozen=True, kw_only=True)
class RLHFArguments(Group):
    """Job"""

    rlhf_type: str = option("grpo", "The training method. Only grpo is available.")
    dry_run: bool = option(False, "Check the data, the rewards and the plan without loading the weights, then stop.")
    ignore_args_error: bool = option(False, "Give a notice for an unknown option, instead of an error.")

    model: ModelArguments
    tuner: TunerArguments
    data: DataArguments
    reward: RewardArguments
    optimization: OptimizationArguments
    performance: PerformanceArguments
    grpo: GRPOArguments
    sampling: SamplingArguments
    objective: ObjectiveArguments
    engine: EngineArguments
    evaluation: EvaluationArguments
    output: OutputArguments

    @property
    def batch(self) -> BatchPlan:
        return plan_batch(self.optimization, self.grpo, world_size())

    def resolved(self) -> Self:
        batch, rate = self.batch, self.optimization.learning_rate
        return replace(
            self,
            optimization=replace(
                self.optimization,
                per_device_train_batch_size=batch.device_rows,
                learning_rate=LEARNING_RATES[self.tuner.tuner_type] if rate is None else rate,
            ),
            grpo=replace(
                self.grpo,
                steps_per_generation=self.grpo.steps_per_generation or batch.rollout_rows // batch.micro_batch_rows,
                generation_batch_size=batch.rollout_rows,
            ),
            evaluation=self._resolved_evaluation(),
            output=replace(
                self.output, output_dir=self.output.output_dir or f"output/{PurePath(self.model.model).name}"
            ),
        )

    def _resolved_evaluation(self) -> EvaluationArguments:
        """The strategy stays None if nothing is evaluated between the first and the last evaluation."""
        evaluation, saving = self.evaluation, self.output.save_strategy
        strategy = evaluation.eval_strategy
        if strategy is None and (evaluation.eval_steps or saving != "no"):
            strategy = "steps" if evaluation.eval_steps else saving
        return replace(
            evaluation,
            eval_strategy=strategy,
            eval_steps=evaluation.eval_steps or (self.output.save_steps if strategy == "steps" else None),
            num_generations_eval=evaluation.num_generations_eval or self.grpo.num_generations,
        )

    def undecided(self) -> tuple[str, ...]:
        return () if self.objective.loss_type in OBJECTIVES else ("loss_type",)

    def problems(self) -> Iterator[str]:
        if self.rlhf_type in OTHER_SWIFT_TYPES:
            yield f"--rlhf_type {self.rlhf_type} is not supported. rlft trains with {join_words([*RLHF_TYPES], 'or')}."
        elif self.rlhf_type not in RLHF_TYPES:
            yield _not_a_choice("rlhf_type", self.rlhf_type, [*RLHF_TYPES])
        if not self.data.dataset:
            yield "--dataset is required: a file, a folder or a hub id with the prompts."
        if not self.reward.reward_funcs and not self.reward.reward_model:
            yield "GRPO needs a reward. Give --reward_funcs, such as `accuracy`, or --reward_model."
        if not self.reward.external_plugins:
            yield from _loss_type_problems(self.objective.loss_type)
        yield from batch_problems(self.batch, self.grpo)
        if self.grpo.async_generate:
            yield from self.engine.async_problems()
        if self.optimization.max_steps == 0:
            yield "--max_steps 0 would train nothing. Use -1 to follow num_train_epochs, or --dry_run true to check."
        if self.model.quant_method and self.tuner.tuner_type != "lora":
            yield f"--quant_method {self.model.quant_method} freezes the weights, so it needs --tuner_type lora."
        yield from version_problems("trl")
        if self.objective.use_liger_loss:
            yield from version_problems("liger-kernel", needed_by="use_liger_loss")
        elif self.performance.use_liger_kernel:
            yield from version_problems("liger-kernel")


def check_loss_type(args: RLHFArguments) -> None:
    """A plugin can register an objective, so a job with plugins is checked again once they are loaded."""
    refuse(list(_loss_type_problems(args.objective.loss_type)))


def _loss_type_problems(loss_type: str) -> Iterator[str]:
    if loss_type not in OBJECTIVES:
        yield _not_a_choice("loss_type", loss_type, list(OBJECTIVES))


def _not_a_choice(name: str, value: str, choices: list[str]) -> str:
    return f"--{name} takes {join_words(choices, 'or')}, not {value!r}.{did_you_mean(value, choices)}"

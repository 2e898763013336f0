"""The options of `rlft rlhf`, and the checks that span its groups."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from rlft.arguments.batch import BatchPlan, batch_problems, plan_batch
from rlft.arguments.data import DataArguments
from rlft.arguments.distillation import GKD_DEFAULTS, DistillationArguments
from rlft.arguments.distributed import DistributedArguments
from rlft.arguments.engine import EngineArguments
from rlft.arguments.fields import option
from rlft.arguments.grpo import GRPOArguments, SamplingArguments
from rlft.arguments.model import ModelArguments, TunerArguments
from rlft.arguments.objective import ObjectiveArguments
from rlft.arguments.optimization import OptimizationArguments, PerformanceArguments
from rlft.arguments.output import CheckpointArguments, EvaluationArguments, OutputArguments
from rlft.arguments.reward import RewardArguments
from rlft.arguments.training import TrainingArguments
from rlft.arguments.turns import TurnArguments
from rlft.arguments.values import join_words, not_a_choice
from rlft.arguments.versions import version_problems
from rlft.arguments.world import world_size
from rlft.errors import UserError
from rlft.objectives import OBJECTIVES

RLHF_TYPES = ("grpo", "gkd")
ALL_TYPES = [*RLHF_TYPES, "dpo", "kto", "rm"]  # those three are jobs of their own, in offline.py
OTHER_SWIFT_TYPES = ("orpo", "simpo", "cpo", "ppo")


class RLHFArguments(TrainingArguments):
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
    def defaults(cls, written: dict[str, Any]) -> dict[str, Any]:
        return GKD_DEFAULTS if written.get("rlhf_type") == "gkd" else {}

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
        names = ["step_rows", "rollout_rows"]
        if objective and objective.normalizer == "micro_batch_tokens":
            names.append("device_rows")
        return {name: getattr(self._plan, name) for name in names}

    def batched(self, step_rows: int) -> Self:
        devices, rows = self.distributed.batch_devices or world_size(), step_rows if self.rlhf_type == "gkd" else 1
        return replace(
            self,
            distributed=replace(self.distributed, batch_devices=devices),
            optimization=self.optimization.accumulating(rows, self._plan.device_rows, devices),
        )

    def resolved(self) -> Self:
        job = super().resolved()
        batch = job.batch
        return replace(
            job,
            grpo=replace(
                self.grpo,
                steps_per_generation=self.grpo.steps_per_generation or batch.rollout_rows // batch.micro_batch_rows,
                generation_batch_size=batch.rollout_rows,
            ),
            data=replace(self.data, max_length=self.data.max_length or self.turns.default_max_length(self.sampling)),
            reward=replace(self.reward, reward_funcs=self.turns.with_gym_reward(self.reward.reward_funcs)),
            evaluation=replace(
                job.evaluation, num_generations_eval=self.evaluation.num_generations_eval or self.grpo.num_generations
            ),
        )

    def undecided(self) -> tuple[str, ...]:
        return () if self.objective.loss_type in OBJECTIVES else ("loss_type",)

    def problems(self) -> Iterator[str]:
        if self.rlhf_type in OTHER_SWIFT_TYPES:
            yield f"--rlhf_type {self.rlhf_type} is not supported. rlft trains with {join_words(ALL_TYPES, 'or')}."
        elif self.rlhf_type not in RLHF_TYPES:
            yield not_a_choice("rlhf_type", self.rlhf_type, ALL_TYPES)
        yield from super().problems()
        if not (self.reward.reward_funcs or self.reward.reward_model or self.asks_for_teacher):
            yield "GRPO needs a reward. Give --reward_funcs, such as `accuracy`, or --reward_model."
        if not self.reward.external_plugins and self.undecided():
            yield not_a_choice("loss_type", self.objective.loss_type, OBJECTIVES)
        yield from _method_problems(self)
        yield from batch_problems(self._plan, self.grpo)
        if self.grpo.async_generate:
            yield from self.engine.async_problems(self.grpo.max_staleness)
        if self.grpo.async_generate and self.turns.enabled:
            yield "--async_generate only samples single turns. Drop it to use tools, a scheduler or an environment."
        yield from version_problems("trl")
        if self.objective.use_liger_loss:
            yield from version_problems("liger-kernel", needed_by="use_liger_loss")
        elif self.performance.use_liger_kernel:
            yield from version_problems("liger-kernel")

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if not self.needs_reference and (self.grpo.ref_model or self.grpo.ref_adapters or self.grpo.sync_ref_model):
            yield "--ref_model, --ref_adapters and --sync_ref_model have no effect here: they need --beta above 0."
        if self.rlhf_type == "grpo" and self.grpo.num_generations == 1 and self.reward.reward_funcs:
            yield "With --num_generations 1 the rewards give no advantage, so they are only measured."
        if (devices := self.distributed.batch_devices) != world_size():
            yield f"A step has {self.batch.step_rows} completions, as on {devices} device(s): see --batch_devices."


def check_loss_type(args: RLHFArguments) -> None:
    """A plugin can register an objective, so a job with plugins is checked again once they are loaded."""
    if args.undecided():
        raise UserError(not_a_choice("loss_type", args.objective.loss_type, OBJECTIVES))


def _method_problems(args: RLHFArguments) -> Iterator[str]:
    """Whether the job has something to learn from, and only options that its way of learning reads."""
    named = args.distillation
    if args.rlhf_type == "gkd":
        yield from _gkd_problems(args)
    elif named.teacher_model and not named.coefficient:
        yield "--teacher_kl_coef 0 leaves --teacher_model unused. Drop one of them."
    elif args.asks_for_teacher:
        yield from _teacher_signal_problems(args)
        if args.grpo.dynamic_sample and not (args.reward.reward_funcs or args.reward.reward_model):
            yield "--dynamic_sample would sample each batch again and again in search of a reward, and there is none."
    elif args.grpo.num_generations < 2:
        yield "--num_generations must be at least 2, since GRPO without a teacher compares a prompt's completions."


def _gkd_problems(args: RLHFArguments) -> Iterator[str]:
    lmbda = args.distillation.lmbda
    for name in args.objective.changed("") + args.grpo.changed("dynamic_sample", "ref_", "sync_ref_model"):
        if name not in ("beta", "overlong_filter", "ref_model_sync_steps", "ref_model_mixup_alpha"):
            yield f"--{name} belongs to GRPO, and has no part in --rlhf_type gkd. Drop it."
    if args.objective.beta > 1:
        yield f"In GKD, --beta runs from 0 (forward KL) to 1 (reverse KL), so it cannot be {args.objective.beta}."
    if args.distillation.sft_alpha and lmbda == 1:
        yield "--sft_alpha acts on the dataset's replies, which --lmbda 1 never takes. Lower --lmbda."
    if args.grpo.async_generate and lmbda < 1:
        yield "--async_generate samples every batch ahead, so in GKD it needs --lmbda 1."


def teacher_prompt_problems(args: RLHFArguments) -> Iterator[str]:
    """For a job whose data turns out to have prompts for a teacher."""
    yield from _teacher_signal_problems(args)
    if args.turns.multi_turn_scheduler:
        yield "A scheduler or an environment may rewrite the prompt, so the data cannot have a teacher_prompt column."


def _teacher_signal_problems(args: RLHFArguments) -> Iterator[str]:
    """For GRPO with a teacher."""
    for name in args.objective.changed("off_policy_sequence_mask_delta", "use_liger_loss"):
        yield f"--{name} needs one advantage per completion, and a teacher gives one per token. Drop it."

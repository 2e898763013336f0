"""Learning from a teacher: by GKD, or as a per-token signal in GRPO."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from rlft.arguments.fields import Arguments, option, options_of
from rlft.arguments.model import absolute_if_folder
from rlft.arguments.parsing import value_of

if TYPE_CHECKING:
    from rlft.arguments.rlhf import RLHFArguments

GKD = {"rlhf_type": ("gkd",)}
GKD_DEFAULTS = {"beta": 0.5, "num_generations": 1}


@dataclass(frozen=True, kw_only=True)
class DistillationArguments(Arguments):
    """Distillation"""

    teacher_model: str | None = option(
        None, "The frozen teacher, a Hugging Face id or folder. Default: the policy itself, reading teacher_prompt."
    )
    teacher_model_revision: str | None = option(None, "Branch, tag or commit of a teacher on the hub.")
    teacher_adapters: tuple[str, ...] = option((), "A LoRA adapter that is part of teacher_model.")
    lmbda: float = option(
        0.5,
        "Share of the batches that the student samples. The others take the dataset's replies.",
        at_least=0,
        at_most=1,
        only_if=GKD,
    )
    sft_alpha: float = option(0.0, "Weight of the cross-entropy on the dataset's replies.", at_least=0, only_if=GKD)
    teacher_kl_coef: float | None = option(
        None,
        "Add this times the teacher's minus the policy's log-prob to each token's advantage. "
        "Default: 1 with a teacher_model or a teacher_prompt column.",
        at_least=0,
        only_if={"rlhf_type": ("grpo",)},
    )

    @property
    def coefficient(self) -> float:
        return 1.0 if self.teacher_kl_coef is None else self.teacher_kl_coef

    def resolved(self) -> Self:
        return replace(self, teacher_model=self.teacher_model and absolute_if_folder(self.teacher_model))

    def problems(self) -> Iterator[str]:
        if len(self.teacher_adapters) > 1:
            yield f"--teacher_adapters takes one adapter, not {len(self.teacher_adapters)}."
        for name in "teacher_adapters", "teacher_model_revision":
            if getattr(self, name) and not self.teacher_model:
                yield f"--{name} needs --teacher_model."


def method_problems(args: "RLHFArguments") -> Iterator[str]:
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


def _gkd_problems(args: "RLHFArguments") -> Iterator[str]:
    options, lmbda = options_of(type(args)), args.distillation.lmbda
    names = [name for name, each in options.items() if each.path == ("objective",)]
    names += ["dynamic_sample", "ref_model", "ref_adapters", "sync_ref_model"]
    for name in names:
        if name not in ("beta", "overlong_filter") and value_of(args, name) != options[name].default:
            yield f"--{name} belongs to GRPO, and has no part in --rlhf_type gkd. Drop it."
    if args.objective.beta > 1:
        yield f"In GKD, --beta runs from 0 (forward KL) to 1 (reverse KL), so it cannot be {args.objective.beta}."
    if args.distillation.sft_alpha and lmbda == 1:
        yield "--sft_alpha acts on the dataset's replies, which --lmbda 1 never takes. Lower --lmbda."
    if args.grpo.async_generate and lmbda < 1:
        yield "--async_generate samples every batch ahead, so in GKD it needs --lmbda 1."


def teacher_prompt_problems(args: "RLHFArguments") -> Iterator[str]:
    """For a job whose data turns out to have prompts for a teacher."""
    yield from _teacher_signal_problems(args)
    if args.turns.multi_turn_scheduler:
        yield "A scheduler or an environment may rewrite the prompt, so the data cannot have a teacher_prompt column."


def _teacher_signal_problems(args: "RLHFArguments") -> Iterator[str]:
    """For GRPO with a teacher."""
    for name in "off_policy_sequence_mask_delta", "use_liger_loss":
        if value_of(args, name) != options_of(type(args))[name].default:
            yield f"--{name} needs one advantage per completion, and a teacher gives one per token. Drop it."

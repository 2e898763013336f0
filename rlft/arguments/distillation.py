"""Learning from a teacher: by GKD, or as a per-token signal in GRPO."""

from collections.abc import Iterator

from rlft.arguments.fields import Arguments, option

GKD = {"rlhf_type": ("gkd",)}
GKD_DEFAULTS = {"beta": 0.5, "num_generations": 1}


class DistillationArguments(Arguments):
    """Distillation"""

    teacher_model: str | None = option(
        None,
        "The frozen teacher, a Hugging Face id or folder. Default: the policy itself, reading teacher_prompt.",
        folder=True,
    )
    teacher_model_revision: str | None = option(None, "Branch, tag or commit of a teacher on the hub.")
    teacher_adapters: tuple[str, ...] = option((), "A LoRA adapter that is part of teacher_model.", single=True)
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

    def problems(self) -> Iterator[str]:
        for name in "teacher_adapters", "teacher_model_revision":
            if getattr(self, name) and not self.teacher_model:
                yield f"--{name} needs --teacher_model."

"""Time a distillation update on fixed rollouts, rlft's GKD beside TRL's tuned DistillationTrainer.

python -m benchmarks.distill [CASE ...] [--json]
"""

import tempfile
from contextlib import ExitStack
from dataclasses import replace

import torch

from benchmarks import workloads
from benchmarks.output import compare, conclude, make_parser
from benchmarks.trainers import LORA, Case, Meter, isolated, model_folder, time_rlft, trl_clock, trl_options

TARGETS = {"math": 2}
CASES = {
    "math": Case(beta=0.5),
    "reverse-kl": Case(beta=1.0),
    "no-groups": Case(beta=0.5, prompts=128, group=1),  # GKD's default: no prompt is shared
    "lora": Case(beta=0.5, lora=True),
    "tiny": Case("tiny", "tiny", beta=0.5, prompts=2, trl_batch=8, steps=2),  # a smoke run for a CPU
}


def save_teacher(shape: str, folder: str) -> None:
    """The student's shape, with other weights."""
    model = workloads.make_model(shape, "cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)
    for weight in model.parameters():
        weight += 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder)
    workloads.make_tokenizer(shape).save_pretrained(folder)


def time_gkd(case: Case, model: str, teacher: str) -> dict[str, float]:
    options = dict(rlhf_type="gkd", teacher_model=teacher, lmbda=1, gradient_accumulation_steps=1)
    options |= {"loss_type": "grpo"}  # the default
    return time_rlft(replace(case, rlft=options | case.rlft), model, sample=False)


def time_trl(case: Case, model: str, teacher: str) -> dict[str, float]:
    """Tuned as for GRPO, with Liger's layers in the teacher too, and without the padding that is meant for cuDNN."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DistillationConfig, DistillationTrainer

    meter, options, losses = Meter(case), trl_options(case), []
    options |= dict(teacher_model_init_kwargs=dict(options["model_init_kwargs"]), pad_to_multiple_of=None)
    steps = [[ids for _, group in case.groups(step) for ids in group] for step in range(case.steps)]

    class Replaying(DistillationTrainer):  # it takes no rollout function
        def _generate_single_turn(self, *_: object) -> list[list[int]]:
            meter(steps[self.state.global_step])
            return steps[self.state.global_step]

        def training_step(self, *arguments: object) -> torch.Tensor:
            losses.append(super().training_step(*arguments))
            return losses[-1]

    with tempfile.TemporaryDirectory() as folder:
        trainer = Replaying(
            model,
            teacher,
            DistillationConfig(folder, **options | case.trl),
            Dataset.from_list([row for row in case.texts() for _ in range(case.group)]),
            callbacks=[trl_clock(meter)],
            peft_config=LoraConfig(**LORA) if case.lora else None,
        )
        if options["use_liger_kernel"]:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance as patch  # as Trainer does

            patch(model=trainer.accelerator.unwrap_model(*trainer.teacher_models.values()))
        trainer.train()
    return meter.result() | {"loss": torch.stack(losses).view(case.steps, -1)[1:].sum(1).mean().item()}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(TARGETS), help=", ".join(CASES))
    args = parser.parse_args()
    results, folders = {}, {}
    with ExitStack() as stack:
        for name in args.cases:
            case = CASES[name]
            if case.shape not in folders:
                teacher = stack.enter_context(tempfile.TemporaryDirectory())
                isolated(save_teacher, case.shape, teacher)
                folders[case.shape] = stack.enter_context(model_folder(case.shape)), teacher
            ours, theirs = (isolated(time, case, *folders[case.shape]) for time in (time_gkd, time_trl))
            losses = f"losses {ours['loss']:.4g} and {theirs['loss']:.4g}"
            results[name] = compare(args, name, ours, theirs, TARGETS.get(name), losses)
    conclude(args, results=results)


if __name__ == "__main__":
    main()

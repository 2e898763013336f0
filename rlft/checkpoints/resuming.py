"""Which checkpoint a run goes on from, and which options may then change."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlft.arguments.fields import Arguments, options_of
from rlft.arguments.optimization import STEP_ROWS
from rlft.arguments.parsing import to_dict
from rlft.arguments.rlhf import RLHFArguments
from rlft.arguments.training import TrainingArguments
from rlft.checkpoints.saved import Saved, checkpoints_in, flaw, renamed_checkpoints
from rlft.errors import UserError

# With another value, the saved weights, rollout, reference or random streams would mean something else.
FIXED = """
    model model_revision adapters quant_method quant_bits bnb_4bit_quant_type tuner_type lora_rank lora_alpha
    use_rslora target_modules seed num_generations num_iterations temperature ref_model ref_adapters sync_ref_model
    kl_in_reward teacher_model teacher_model_revision teacher_adapters teacher_kl_coef
""".split()  # noqa: SIM905
PATHS = ("model", "adapters", "ref_model", "ref_adapters", "teacher_model", "teacher_adapters")
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "generation_batch_size")
# Groups whose options never change what is learned.
FREE_GROUPS = ("performance", "distributed", "engine", "evaluation", "output", "checkpoint")


def resume_source(job: TrainingArguments) -> Saved | None:
    """The checkpoint to resume from. None starts afresh."""
    given, output = job.checkpoint.resume_from_checkpoint, Path(str(job.output.for_model(job.model.model).output_dir))
    if not given:
        return None
    if given == "auto":
        saved = Saved.newest_in(output)
        if not saved and (renamed := renamed_checkpoints(output)):
            raise UserError(
                f"{output} holds a run whose checkpoint has been renamed. To go on with it, give "
                f"--resume_from_checkpoint {renamed[0]}. To start afresh, choose another --output_dir."
            )
        return saved
    if not (path := Path(given).expanduser()).is_dir():
        raise UserError(f"--resume_from_checkpoint {path}: there is no such folder. Give a checkpoint, or auto.")
    return Saved.newest_in(path) or Saved.at(path)


def with_batch_of(saved: Saved, job: TrainingArguments) -> TrainingArguments:
    """A run that goes on with its old options keeps its batch, on any number of ranks."""
    rows, devices = saved.batch.get("step_rows", STEP_ROWS), saved.options.get("batch_devices")
    if isinstance(job, RLHFArguments) and not job.distributed.batch_devices and isinstance(devices, int):
        as_before = replace(job, distributed=replace(job.distributed, batch_devices=max(1, devices))).batched(rows)
        if fits(saved, as_before.step_shape):
            return as_before
    return job.batched(rows)


def fits(saved: Saved, shape: dict[str, int]) -> bool:
    return all(shape.get(name, size) == size for name, size in saved.batch.items())


def changes(saved: Saved, job: Arguments) -> dict[str, tuple[Any, Any]]:
    """The options that bear on training and differ from the checkpoint's, each with its old and new value."""
    now, changed = to_dict(job), {}
    for name, declared in options_of(type(job)).items():
        default = list(declared.default) if isinstance(declared.default, tuple) else declared.default
        old, new = saved.options.get(name, default), now.get(name, default)
        if old != new and not declared.spec.secret and set(declared.path).isdisjoint(FREE_GROUPS):
            changed[name] = (old, new)
    return changed


def describe_change(name: str, old: Any, new: Any) -> str:
    return f"--{name} is {new!r:.200}, and was {old!r:.200}"


def resume_problems(saved: Saved, job: TrainingArguments) -> Iterator[str]:
    was, method = (options.get("rlhf_type", "sft") for options in (saved.options, to_dict(job)))
    if was != method:
        yield (
            f"{saved.path} was trained by {was}, so {method} cannot resume it. "
            "To start from its weights, give it as --model, with another --output_dir."
        )
        return
    changed = changes(saved, job)
    for name, (old, new) in changed.items():
        if _is_conflict(name, old, new):
            yield f"{describe_change(name, old, new)} in {saved.path}. It cannot change when resuming."
    if not fits(saved, job.step_shape):
        flags = "; ".join(describe_change(name, *changed[name]) for name in BATCH if name in changed)
        rollout = saved.batch.get("rollout_rows")
        yield (
            f"{saved.path} takes steps of {saved.batch.get('step_rows')} "
            f"{f'completions from rollouts of {rollout}' if rollout else 'rows'}, and the batch cannot change when "
            f"resuming: {flags or ('--batch_devices differs' if rollout else 'the number of processes differs')}."
        )


def resume_notices(saved: Saved, job: Arguments) -> Iterator[str]:
    for name, (old, new) in changes(saved, job).items():
        if name not in (*BATCH, "dry_run"):
            yield f"{describe_change(name, old, new)} in the checkpoint. The new value applies."
    if later := [path for step, path in checkpoints_in(saved.path.parent).items() if step > saved.step]:
        names = (f"{path.name} ({reason})" if (reason := flaw(path)) else path.name for path in later)
        yield f"Resuming from {saved.path.name}, and not from the later {', '.join(names)}."


def _is_conflict(name: str, old: Any, new: Any) -> bool:
    if name == "beta":  # it decides whether there is a reference
        return bool(old) != bool(new)
    if name in PATHS and old and new:  # a folder that is gone has moved, as to another machine
        before = Path(str(old[0] if isinstance(old, list) else old))
        return not before.is_absolute() or before.exists()
    return name in FIXED

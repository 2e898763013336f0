"""The model that a student learns from: a frozen one, the base of its adapter, or the student itself."""

from dataclasses import replace

import torch
from peft import PeftModel
from torch import nn

from rlft.arguments.model import ModelArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.model.loading import load_model
from rlft.model.lora import TRAINED, causal_lm, merged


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

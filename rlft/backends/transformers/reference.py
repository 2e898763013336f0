"""The policy that the KL term stays close to: by default, the one that the run began with."""

import copy
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from peft import PeftModel
from torch import nn

from rlft.arguments.model import ModelArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.errors import UserError
from rlft.model.adapters import REFERENCE, TRAINED, adapter_parameters, attach_adapter
from rlft.model.loading import load_model
from rlft.model.lora import copy_adapter, merged
from rlft.model.sharding import local


@dataclass
class Reference:
    model: nn.Module  # the policy's own under LoRA, unless --ref_model names another
    adapter: str | None
    follows: nn.Module | None = None  # the policy, with --sync_ref_model

    def __post_init__(self) -> None:
        if any(own is None or live is None or own.shape != live.shape for own, live in self.followers):
            raise UserError(
                "--sync_ref_model needs a reference of the policy's shape. Drop --ref_model and --ref_adapters."
            )

    @property
    def followers(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """The (reference, policy) pairs that are mixed. Looked up each time, because sharding replaces them."""
        if self.model is self.follows:
            return list(zip_longest(adapter_parameters(self.model, REFERENCE), adapter_parameters(self.model, TRAINED)))
        return list(zip_longest(self.model.parameters(), self.follows.parameters())) if self.follows else []

    def move_toward_policy(self, share: float) -> None:
        for own, target in self.followers:
            local(own).lerp_(local(target).to(own.dtype), share)


def reference_source(args: RLHFArguments) -> ModelArguments | None:
    """What --ref_model names, if the run uses it."""
    if not (args.needs_reference and (named := args.grpo.ref_model)):
        return None
    return replace(args.model, model=named, model_revision=None, adapters=args.grpo.ref_adapters, template=None)


def make_reference(args: RLHFArguments, model: nn.Module, device: torch.device) -> Reference:
    """Call before `model` has trained."""
    grpo = args.grpo
    follows = model if grpo.sync_ref_model else None
    if isinstance(model, PeftModel) and not grpo.ref_model:
        if grpo.ref_adapters not in ((), args.model.adapters):
            attach_adapter(model, grpo.ref_adapters[0], REFERENCE)
        elif args.model.adapters or grpo.sync_ref_model:
            copy_adapter(model)
        else:
            return Reference(model, None)  # a new adapter adds nothing yet
        for adapter in (REFERENCE, TRAINED):  # a new adapter comes unfrozen, or freezes the other
            for parameter in adapter_parameters(model, adapter):
                parameter.requires_grad_(adapter == TRAINED)
        return Reference(model.eval(), REFERENCE, follows)
    if grpo.ref_model or grpo.ref_adapters:
        source = reference_source(args) or replace(args.model, adapters=grpo.ref_adapters)
        reference = merged(load_model(source, device))
    else:
        reference = copy.deepcopy(model).requires_grad_(False)
    return Reference(reference, TRAINED if isinstance(reference, PeftModel) else None, follows)

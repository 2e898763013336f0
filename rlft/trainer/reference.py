"""The policy that the KL term stays close to: by default, the one that the run began with."""

import copy
from dataclasses import dataclass, replace

import torch
from peft import PeftModel
from torch import Tensor, nn

from rlft.arguments.rlhf import RLHFArguments
from rlft.errors import UserError
from rlft.model.loading import load_model
from rlft.model.lora import REFERENCE, TRAINED, adapter_parameters, attach_adapter, freeze_copy_of_adapter


@dataclass
class Reference:
    model: nn.Module  # the policy's own under LoRA, unless --ref_model names another
    adapter: str | None
    followers: list[tuple[nn.Parameter, nn.Parameter]]  # (reference, policy) pairs that --sync_ref_model mixes

    @torch.no_grad()
    def move_toward_policy(self, share: float) -> None:
        for own, target in self.followers:
            own.lerp_(target.to(own.dtype), share)


def make_reference(args: RLHFArguments, model: nn.Module, device: torch.device) -> Reference | None:
    """Call before `model` has trained."""
    grpo = args.grpo
    if not args.objective.beta:
        return None
    if isinstance(model, PeftModel) and not grpo.ref_model:
        if grpo.ref_adapters:
            attach_adapter(model, grpo.ref_adapters[0], REFERENCE)
        elif args.model.adapters or grpo.sync_ref_model:
            freeze_copy_of_adapter(model)
        else:
            return Reference(model, None, [])  # a new adapter adds nothing yet
        frozen, live = adapter_parameters(model, REFERENCE), adapter_parameters(model, TRAINED)
        for parameter in frozen + live:  # adding an adapter resets these flags
            parameter.requires_grad_(False)
        for parameter in live:
            parameter.requires_grad_(True)
        return Reference(model.eval(), REFERENCE, _followers(args, frozen, live))
    if grpo.ref_model or grpo.ref_adapters:
        named = replace(args.model, model=grpo.ref_model, model_revision=None) if grpo.ref_model else args.model
        reference = load_model(replace(named, adapters=grpo.ref_adapters), device)
        reference = reference.merge_and_unload() if grpo.ref_adapters else reference
        if reference.config.get_text_config().vocab_size < model.config.get_text_config().vocab_size:  # type: ignore[union-attr, operator]
            raise UserError(
                f"--ref_model {grpo.ref_model!r} has a smaller vocabulary than the model, so it cannot score its tokens."
            )
    else:
        reference = copy.deepcopy(model).requires_grad_(False)
    return Reference(reference, None, _followers(args, list(reference.parameters()), list(model.parameters())))


def _followers(
    args: RLHFArguments, frozen: list[nn.Parameter], live: list[nn.Parameter]
) -> list[tuple[nn.Parameter, nn.Parameter]]:
    if not args.grpo.sync_ref_model:
        return []
    if [p.shape for p in frozen] != [p.shape for p in live]:
        raise UserError(
            "--sync_ref_model needs a reference of the policy's shape. Drop --ref_model and --ref_adapters."
        )
    return list(zip(frozen, live, strict=True))

"""AdamW with fp32 gradients and master weights, so that small updates survive half precision."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rlft.arguments.optimization import OptimizationArguments
from rlft.trainer.world import World

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_LOSS_SCALE = 2.0**14, 200


class Optimizer:
    def __init__(
        self, parameters: Iterable[nn.Parameter], args: OptimizationArguments, world: World, dtype: torch.dtype
    ):
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.masters = [parameter.detach().float() for parameter in self.parameters]  # fp32 weights are their own
        self.max_grad_norm, self.world = args.max_grad_norm, world
        groups = [
            {"params": [master for master in self.masters if master.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [master for master in self.masters if master.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            groups, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon, fused=True
        )
        self.gradient = torch.empty(0)
        # float16 cannot hold the small gradients of a mean over many tokens.
        self.scales_loss = dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self._finite_steps = 0
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, master=master: _accumulate(parameter, master)
            )

    @property
    def unallocated_bytes(self) -> int:
        """What a step will still allocate: the gradient, the moments if new, and the largest weight's own gradients."""
        sizes = [master.nbytes for master in self.masters]
        return sum(sizes) * (1 if self.adamw.state else 3) + 2 * max(sizes)

    def zero_grad(self) -> None:
        """All gradients are views of one buffer, which exists only during an update."""
        self._free_gradient()
        sizes = [master.numel() for master in self.masters]
        self.gradient = torch.zeros(sum(sizes), device=self.world.device)
        for parameter, master, part in zip(self.parameters, self.masters, self.gradient.split(sizes), strict=True):
            parameter.grad, master.grad = None, part.view_as(master)

    @property
    def sums(self) -> dict[Tensor, Tensor]:
        """Where a layer may add the gradient of a weight that is not sharded, during an update."""
        pairs = zip(self.parameters, self.masters, strict=True)
        return {parameter: master.grad for parameter, master in pairs if master.grad is not None}

    def finish_gradient(self) -> float:
        """Sum the gradient over ranks and return its norm."""
        self.world.sum(self.gradient)
        if self.scales_loss:
            self.gradient /= self.loss_scale
        return nn.utils.get_total_norm([master.grad for master in self.masters if master.grad is not None]).item()

    def lower_loss_scale(self) -> bool:
        """After an overflow: whether a second try can help."""
        self._finite_steps = 0
        if self.loss_scale == 1:
            return False
        self.loss_scale /= 2
        return True

    @torch.no_grad()
    def step(self, learning_rate: float, grad_norm: float) -> None:
        if 0 < self.max_grad_norm < grad_norm:
            self.gradient *= self.max_grad_norm / (grad_norm + 1e-6)
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.adamw.step()
        torch._foreach_copy_(list(self.parameters), self.masters)
        self._free_gradient()
        self._finite_steps += 1
        if self.scales_loss and self._finite_steps % STEPS_TO_DOUBLE_LOSS_SCALE == 0:
            self.loss_scale *= 2

    def _free_gradient(self) -> None:
        self.adamw.zero_grad()
        self.gradient = torch.empty(0)


def _accumulate(parameter: Tensor, master: Tensor) -> None:
    assert master.grad is not None
    if parameter.grad is not None:  # None where the layer has added to `sums` itself
        master.grad.add_(parameter.grad)
        parameter.grad = None

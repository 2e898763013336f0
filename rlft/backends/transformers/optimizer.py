"""AdamW with fp32 gradients and master weights, so that small updates survive half precision."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlft.arguments.optimization import OptimizationArguments
from rlft.hardware import runs_triton
from rlft.model.sharding import local
from rlft.model.torch_private import copy_each
from rlft.runtime.mesh import Mesh

FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_LOSS_SCALE = 2.0**14, 200
MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Under FSDP2, the masters, gradient and moments are those of this rank's slices."""

    def __init__(self, parameters: Iterable[nn.Parameter], args: OptimizationArguments, mesh: Mesh, dtype: torch.dtype):
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.masters = [local(parameter).float() for parameter in self.parameters]  # fp32 weights are their own
        self.max_grad_norm, self.mesh = args.max_grad_norm, mesh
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
        self._steps = self._finite_steps = 0
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            parameter.register_post_accumulate_grad_hook(partial(_accumulate, master, mesh.device))

    @property
    def unallocated_bytes(self) -> int:
        """What a step will still allocate: the gradient, the moments if new, and the largest weight's own gradients."""
        if self.mesh.layout.offload:
            return 0
        sizes = [master.nbytes for master in self.masters]
        return sum(sizes) * (1 if self.adamw.state else 3) + 2 * max(sizes)

    def zero_grad(self) -> None:
        """All gradients are views of one buffer, which exists only during an update."""
        self._free_gradient()
        sizes = [master.numel() for master in self.masters]
        self.gradient = torch.zeros(sum(sizes), device=self.masters[0].device)
        for parameter, master, part in zip(self.parameters, self.masters, self.gradient.split(sizes), strict=True):
            parameter.grad, master.grad = None, part.view_as(master)

    @property
    def sums(self) -> dict[Tensor, Tensor]:
        """Where a layer may add the gradient of a weight that is not sharded, during an update."""
        pairs = () if self.mesh.layout.sharded else zip(self.parameters, self.masters, strict=True)
        return {parameter: master.grad for parameter, master in pairs if master.grad is not None}

    def finish_gradient(self) -> float:
        """Sum the gradient over ranks and return its norm."""
        sharded = self.mesh.layout.sharded  # FSDP2 sums during the backward pass
        if not sharded:
            self.mesh.sum(self.gradient)
        if self.scales_loss:
            self.gradient /= self.loss_scale
        norm = nn.utils.get_total_norm([master.grad for master in self.masters if master.grad is not None]).item()
        return math.hypot(*self.mesh.gather([norm])) if sharded else norm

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
        self.copy_masters_to_model()
        self._free_gradient()
        self._steps += 1
        self._finite_steps += 1
        if self.scales_loss and self._finite_steps % STEPS_TO_DOUBLE_LOSS_SCALE == 0:
            self.loss_scale *= 2

    def copy_masters_to_model(self) -> None:
        copy_each([local(parameter) for parameter in self.parameters], self.masters)

    def state(self) -> dict[str, Any]:
        loss_scale = self.loss_scale if self.scales_loss else None
        return {"steps": self._steps, "loss_scale": loss_scale, "finite_steps": self._finite_steps}

    def load_state(self, state: dict[str, Any]) -> None:
        """Also allocates the moments, which the caller fills through `tensors`."""
        if "scaler" in state:  # in format 1, SFT ran on TRL's trainer
            state = {"steps": int(max(state["steps"])), "loss_scale": None, "finite_steps": 0}
        self._steps, self._finite_steps = state["steps"], state["finite_steps"]
        if self.scales_loss:
            self.loss_scale = state["loss_scale"] or FIRST_LOSS_SCALE
        for master in self.masters if self._steps else ():
            step = torch.tensor(self._steps, dtype=torch.float32, device=master.device)
            self.adamw.state[master] = {"step": step} | {name: torch.empty_like(master) for name in MOMENTS}

    def tensors(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each live state tensor, after its kind and its weight."""
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            yield "master", parameter, master
            for name in MOMENTS if self._steps else ():
                yield name, parameter, self.adamw.state[master][name]

    def _free_gradient(self) -> None:
        self.adamw.zero_grad()
        self.gradient = torch.empty(0)


def _accumulate(master: Tensor, device: torch.device, parameter: Tensor) -> None:
    if parameter.grad is None:  # its layer has added it to `sums`
        return
    assert master.grad is not None
    if master.is_cpu and device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # torch 2.11 calls this while the gradient is on its way
    if runs_triton(master.device):
        from rlft.model.kernels.sums import add

        add(master.grad, local(parameter.grad))
    else:
        master.grad.add_(local(parameter.grad))
    parameter.grad = None

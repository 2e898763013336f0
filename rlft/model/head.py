"""Find out how a model turns its last hidden states into logits."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from rlft.errors import UserError
from rlft.loss import Head
from rlft.model.overrides import overridden

_TINY, _HUGE = 2.0**-20, 2.0**40


@dataclass(frozen=True)
class OutputLayer:
    linear: nn.Linear
    vocabulary: int  # less than the layer's width where a model cuts off padding rows
    scale: float
    softcap: float | None

    def head(self) -> Head:
        """Read inside the model's forward, where sharded weights are whole."""
        weight, bias = self.linear.weight, self.linear.bias
        if self.vocabulary < len(weight):
            weight, bias = weight[: self.vocabulary], None if bias is None else bias[: self.vocabulary]  # type: ignore[assignment]
        return Head(weight, bias, self.scale, self.softcap)


@torch.no_grad()
def find_output_layer(model: PreTrainedModel, device: torch.device) -> OutputLayer:
    """Measure the scale and cap by feeding known logits to the model: each family's config names them differently."""
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear:
        raise UserError(
            f"The model's head is a {type(linear).__module__}.{type(linear).__name__}, and rlft needs a plain linear "
            "layer. If it is a LoRA target, leave it out of --target_modules."
        )
    raw = torch.linspace(-30, 30, linear.out_features, dtype=torch.float64, device=device)
    raw[0], raw[1] = _TINY, _HUGE
    with overridden([(linear, "forward", lambda hidden: raw.clone().expand(*hidden.shape[:-1], -1))]):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False).logits
    logits = logits[0, -1].double()
    scale = logits[0].item() / _TINY
    softcap = logits[1].item() if logits[1] < scale * _HUGE / 2 else None
    expected = scale * raw[: len(logits)]
    if softcap:
        expected = softcap * torch.tanh(expected / softcap)
    if not torch.allclose(logits, expected, rtol=1e-5, atol=1e-5):
        raise UserError(f"{type(model).__name__} changes its logits in a way that the fused loss cannot reproduce.")
    return OutputLayer(linear, len(logits), round(scale, 10), softcap)

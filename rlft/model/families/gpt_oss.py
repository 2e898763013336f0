"""gpt-oss: attention with sinks, and experts in every layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rlft.model.families.llama import Llama, routed
from rlft.model.families.ops import Attention, Ops


class GptOss(Llama):
    model_types = ("gpt_oss",)
    rotates_like_llama = False

    @property
    def activation(self) -> str:
        """Its config says SiLU, but its experts clamp and shift what they multiply."""
        return "clamped_swiglu"

    def attention(self, module: Any) -> Attention:
        return replace(super().attention(module), sink_owner=module)

    def mixture(self, ops: Ops, block: Any, normed: Tensor) -> Tensor:
        if type(block.experts).__name__ != "GptOssExperts":  # MXFP4 and adapters bring their own forward
            return block(normed.view(1, -1, normed.shape[-1]))[0].view_as(normed)
        return routed(ops, block.router, block.experts, normed, normed)

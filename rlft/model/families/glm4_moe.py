"""GLM-4 MoE: part of each head rotates, and every token also goes through a shared expert."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from rlft.model.families.llama import Llama
from rlft.model.families.ops import Attention, Ops


class Glm4Moe(Llama):
    model_types = ("glm4_moe",)
    rotates_like_llama = False

    def attention(self, module: Any) -> Attention:
        share = self.config.rope_parameters.get("partial_rotary_factor", 1.0)
        return replace(super().attention(module), rotated=int(module.head_dim * share))

    def mixture(self, ops: Ops, block: Any, normed: Tensor) -> Tensor:
        return super().mixture(ops, block, normed) + ops.total(ops.mlp(block.shared_experts, normed))

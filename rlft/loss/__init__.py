"""The fused head and loss. It needs torch, and Triton on a GPU, but not transformers."""

from rlft.loss.divergence import States, divergence_loss
from rlft.loss.fused import LossOutput, score_tokens
from rlft.loss.head import Head
from rlft.loss.module import FusedGRPOLoss
from rlft.loss.policy import high_entropy_mask, policy_loss, row_weights
from rlft.loss.terms import LossInputs
from rlft.objectives import Tokens, register_objective

__all__ = [
    "FusedGRPOLoss",
    "Head",
    "LossInputs",
    "LossOutput",
    "States",
    "Tokens",
    "divergence_loss",
    "high_entropy_mask",
    "policy_loss",
    "register_objective",
    "row_weights",
    "score_tokens",
]

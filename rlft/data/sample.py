"""The unit that a back end computes: a prefix, and the tokens after it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Prefix:
    """What a model reads before a completion. Equal ids can stand for different inputs, so the key identifies it."""

    key: str
    length: int
    token_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> Self:
        key = hashlib.blake2b(np.array(token_ids, np.int64).tobytes(), digest_size=16).hexdigest()
        return cls(key, len(token_ids), tuple(token_ids))


@dataclass(eq=False)
class Sample:
    """Only the rank `holder` has the arrays. On the others they are empty, and what is None is None on all ranks."""

    prefix: Prefix
    length: int  # of the completion
    loss_tokens: int
    token_ids: np.ndarray
    loss_mask: np.ndarray  # False for tokens that are read but not scored
    # These have one value for each token that `loss_mask` keeps.
    rollout_logprobs: np.ndarray | None = None  # None for a reply from the dataset
    old_logprobs: np.ndarray | None = None  # None while the weights that sampled it are still the policy's
    ref_logprobs: np.ndarray | None = None
    teacher_logprobs: np.ndarray | None = None
    entropy_mask: np.ndarray | None = None
    teacher_prefix: Prefix | None = None  # what the teacher reads in place of `prefix`
    version: int = 0  # of the oldest weights that may have sampled it
    holder: int = 0
    # Set for one optimizer step, from its episode:
    advantage: float = 0.0
    weight: float = 0.0  # of each token, which holds the whole normaliser

    @classmethod
    def of(cls, prefix: Prefix, token_ids: ArrayLike, loss_mask: ArrayLike = True, **fields: Any) -> Self:
        ids = np.array(token_ids, np.int64)
        mask = np.full(len(ids), loss_mask, bool)
        return cls(prefix, len(ids), int(mask.sum()), ids, mask, **fields)

    def __len__(self) -> int:
        """Tokens that the model reads: the last one is only predicted."""
        return self.prefix.length + self.length - 1

    def for_teacher(self) -> "Sample":
        return self if self.teacher_prefix is None else replace(self, prefix=self.teacher_prefix, teacher_prefix=None)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def prefixes(self) -> dict[str, Prefix]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Prefix)}

    def outline(self) -> dict[str, Any]:
        """What every rank knows of it, as JSON values."""
        prefixes = {name: {"key": prefix.key, "length": prefix.length} for name, prefix in self.prefixes().items()}
        return vars(self) | {name: [] for name in self.arrays()} | prefixes

    @classmethod
    def from_outline(cls, outline: Mapping[str, Any]) -> Self:
        arrays = {name: np.empty(0, np.float32) for name, value in outline.items() if value == []}
        prefixes = {name: Prefix(**value) for name, value in outline.items() if isinstance(value, dict)}
        return cls(**{**outline, **arrays, **prefixes})

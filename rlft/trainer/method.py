"""What a training method adds to the loop: which log-probs it needs, how it weighs samples, and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rlft.backends.backend import Backend, Loss, MicroBatch, Outputs, Role
from rlft.data.episode import Episode, samples_of
from rlft.data.sample import Sample
from rlft.errors import RunError
from rlft.loss import LossOutput, score_tokens


class Method(ABC):
    def __init__(self, backend: Backend, temperature: float = 1.0, max_logprob_gap: float = np.inf) -> None:
        self.backend, self.mesh = backend, backend.mesh
        self.temperature, self.max_logprob_gap = temperature, max_logprob_gap
        self._computed: dict[Sample, np.ndarray] = {}  # the policy's log-probs in the last gradient

    @abstractmethod
    def weigh(self, episodes: Sequence[Episode]) -> tuple[dict[Sample, Sample], Loss]:
        """Fix all that depends on the whole step. Returns weighted copies of the samples, each with its original."""

    def score(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Give new episodes the log-probs of frozen models. Returns any metrics."""
        return {}

    def measure(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Metrics of held-out episodes."""
        return {}

    def follow_policy(self, step: int) -> None:  # noqa: B027
        """After each step."""

    def forward_backward(self, episodes: Sequence[Episode], meanwhile: Callable[[], None] = lambda: None) -> Outputs:
        self._computed = {}
        if any(sample.old_logprobs is not None for sample in samples_of(episodes)):
            self.remember_policy(episodes)  # a step that straddles two rollouts is off-policy as a whole
        weighted, loss = self.weigh(episodes)
        outputs = self.backend.forward_backward(list(weighted), loss, meanwhile)
        self._computed = dict(zip(weighted.values(), outputs.logprobs, strict=True))
        outputs.metrics |= self._check_engine(samples_of(episodes))
        return outputs

    def remember_policy(self, episodes: Sequence[Episode]) -> None:
        """Before the weights change, give episodes that wait for a later step their old log-probs."""
        waiting = [sample for sample in samples_of(episodes) if sample.old_logprobs is None]
        unknown = [sample for sample in waiting if sample not in self._computed]
        known = self._computed | dict(zip(unknown, self.scores(unknown).logprobs, strict=True))
        for sample in waiting:
            sample.old_logprobs = known[sample]

    def scores(self, samples: Sequence[Sample], role: Role = "policy") -> Outputs:
        loss = Loss(partial(_only_scores, self.temperature))
        return self.backend.forward(samples, loss, role) if samples else Outputs([], [], {})

    def _check_engine(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Compare the sampler's log-probs with the trainer's for the same weights."""
        own = self._computed | {sample: sample.old_logprobs for sample in samples if sample.old_logprobs is not None}
        differences = (ours - s.rollout_logprobs for s, ours in own.items() if s.rollout_logprobs is not None)
        gaps = abs(np.concatenate([[], *differences]))
        total, count = self.mesh.sum(torch.tensor([np.nansum(gaps), (~np.isnan(gaps)).sum()])).tolist()
        if count and total / count > self.max_logprob_gap:
            raise RunError(
                f"The engine's log-probs differ from the trainer's by {total / count:.2f} on average; rounding stays "
                "under 0.1. The engine most likely holds other weights (another model, adapter, quantisation or "
                "trainer) or reads the prompt differently; with --async_generate, the learning rate may be too high. "
                "This step was not applied. If the gap is expected, raise --max_logprob_gap."
            )
        return {"rollout/logprob_gap": total / count} if count else {}


def by_tokens(episodes: Sequence[Episode]) -> dict[Sample, Sample]:
    """Weigh every scored token alike, for a mean over the step."""
    weight = 1 / max(1, sum(episode.loss_tokens for episode in episodes))
    return {replace(sample, weight=weight): sample for episode in episodes for sample in episode.samples}


def _only_scores(temperature: float, batch: MicroBatch) -> LossOutput:
    scores = score_tokens(*batch.states, batch.targets, temperature)
    return LossOutput(scores.logprobs.new_zeros(()), *scores, {})

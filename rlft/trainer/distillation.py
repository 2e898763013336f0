"""GKD: the mean divergence from the teacher over the step's tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from rlft.arguments.rlhf import RLHFArguments
from rlft.backends.backend import Backend, Loss, MicroBatch
from rlft.data.episode import Episode
from rlft.data.sample import Sample
from rlft.loss import LossOutput, divergence_loss
from rlft.model.packing import joined
from rlft.trainer.method import Method, by_tokens
from rlft.trainer.supervised import cross_entropy


class Distillation(Method):
    def __init__(self, args: RLHFArguments, backend: Backend) -> None:
        super().__init__(backend, args.sampling.temperature, args.grpo.max_logprob_gap)
        self.beta, self.sft_alpha = args.objective.beta, args.distillation.sft_alpha

    def weigh(self, episodes: Sequence[Episode]) -> tuple[dict[Sample, Sample], Loss]:
        return by_tokens(episodes), Loss(partial(_loss, self.temperature, self.beta, self.sft_alpha), True)

    def measure(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return mean_divergence(self.backend, episodes, self.temperature, self.beta)


def mean_divergence(backend: Backend, episodes: Sequence[Episode], temperature: float, beta: float) -> dict[str, float]:
    outputs = backend.forward(list(by_tokens(episodes)), Loss(partial(_loss, temperature, beta, 0.0), True))
    return {"divergence": outputs.metrics["loss"] if any(each.loss_tokens for each in episodes) else np.nan}


def _loss(temperature: float, beta: float, sft_alpha: float, batch: MicroBatch) -> LossOutput:
    assert batch.teacher
    weight, (hidden, head) = batch.samples[0].weight, batch.states
    output = divergence_loss(batch.states, batch.teacher, batch.targets, temperature, beta, weight)
    is_written = np.concatenate([np.full(each.loss_tokens, each.rollout_logprobs is None) for each in batch.samples])
    if not (sft_alpha and is_written.any()):
        return output
    written = joined(is_written.nonzero(), hidden.device)
    supervised = cross_entropy(hidden[written], head, batch.targets[written], sft_alpha * weight)
    return output._replace(loss=output.loss + supervised.loss)

"""Choose the size of micro-batches from free memory, and make them smaller when memory runs out."""

import gc
import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar

import torch

from rlft.arguments.optimization import PerformanceArguments
from rlft.backends.splitting import micro_batches, tokens_in
from rlft.backends.transformers.optimizer import Optimizer
from rlft.data.sample import Sample
from rlft.errors import CollectiveError, RunError
from rlft.model.checkpointing import Checkpointing
from rlft.model.longrope import crosses
from rlft.model.memory import GIB, LOSS_WORKSPACE, free_bytes
from rlft.model.policy import Policy
from rlft.model.sharding import gathered_bytes, reshard

logger = logging.getLogger(__name__)
T = TypeVar("T")
# Takes the micro-batches, how many more must be run for nothing, and how to keep activations.
Work = Callable[[list[list[Sample]], int, Checkpointing], T]

MOST_ACTIVATION_BYTES = {"cuda": 30 * GIB, "cpu": GIB}  # larger micro-batches are no faster
FEWEST_EFFICIENT_TOKENS = 1024  # below this, recomputing activations costs less than small micro-batches do


class MicroBatcher:
    """For one policy. With a `teacher`, each micro-batch goes through both."""

    def __init__(
        self, policy: Policy, teacher: Policy | None, performance: PerformanceArguments, optimizer: Optimizer
    ) -> None:
        self.policy, self.performance, self.optimizer, self.mesh = policy, performance, optimizer, optimizer.mesh
        self.teacher, self.readers, self.cost = teacher, [policy, *filter(None, [teacher])], policy.cost
        self.ample = max(MOST_ACTIVATION_BYTES[self.mesh.device.type] // self.cost.plain, 4 * FEWEST_EFFICIENT_TOKENS)
        saving = [Checkpointing.ON, *[Checkpointing.OFFLOADED] * (self.mesh.device.type == "cuda")]
        choices = {None: [Checkpointing.OFF, *saving], True: saving, False: [Checkpointing.OFF]}
        self.choices = choices[performance.gradient_checkpointing]  # the fastest first
        gathered = sum(gathered_bytes(model, self.mesh.layout) for model in {each.model for each in self.readers})
        self.reserved_bytes = len(self.readers) * LOSS_WORKSPACE + gathered

    def run(self, samples: list[Sample], work: Work[T], training: bool) -> T:
        """Call `work` on this rank's `samples`. Under FSDP2 each rank idles until the busiest is done."""
        if not self.mesh.layout.sharded:
            return self.mesh.together(partial(self._alone, samples, work, training), alone=True)
        checkpointing = Checkpointing(max(self.mesh.gather([int(self._checkpointing(samples, training))])))
        batches, _ = self._split(samples, checkpointing)
        try:
            result = work(batches, max(self.mesh.gather([len(batches)])) - len(batches), checkpointing)
        except torch.OutOfMemoryError as error:
            raise CollectiveError(
                f"Out of memory in micro-batches of up to {max(map(self._tokens, batches), default=0):,} tokens, which "
                "FSDP2 cannot repeat. Resume with a lower --max_tokens_per_pass, --gradient_checkpointing true or "
                "--fsdp_offload true."
            ) from error
        for reader in self.readers:
            reshard(reader.lm)
        return result

    def _alone(self, samples: list[Sample], work: Work[T], training: bool) -> T:
        """Starts over if memory runs out."""
        while True:
            checkpointing = self._checkpointing(samples, training)
            batches, per_token = self._split(samples, checkpointing)
            try:
                return work(batches, 0, checkpointing)
            except torch.OutOfMemoryError as error:
                largest = max(batches, key=self._tokens, default=[])
                can_save = training and checkpointing != self.choices[-1]
                if not largest or (max(map(len, batches)) == 1 and not can_save):
                    raise RunError(
                        "Out of memory with one completion in a micro-batch. Lower --max_completion_length or "
                        "--max_length, train with LoRA, or spread the model over more GPUs."
                    ) from error
            self.allowance = min(self.allowance, per_token * self._tokens(largest)) * 2 // 3
            logger.warning("Out of memory: repeating the step in smaller micro-batches, which gives the same update.")
            gc.collect()
            torch.cuda.empty_cache()

    @cached_property
    def allowance(self) -> int:
        """Bytes for activations. Measured at first use, once the engine holds its memory."""
        free = free_bytes(self.mesh.device)
        if self.mesh.device.type == "cuda":
            free -= self.optimizer.unallocated_bytes + self.reserved_bytes
        return max(0, int(0.85 * (min(self.mesh.gather([free])) if self.mesh.layout.sharded else free)))

    def _checkpointing(self, samples: list[Sample], training: bool) -> Checkpointing:
        if not training:  # which needs no more memory than that
            return Checkpointing.ON
        efficient = min(FEWEST_EFFICIENT_TOKENS, self._tokens(samples)) if self.mesh.device.type == "cuda" else 0
        tokens = max([efficient, *map(len, samples)])
        fitting = (each for each in self.choices if tokens * self.cost[each] <= self.allowance)
        return next(fitting, self.choices[-1])

    def _tokens(self, samples: list[Sample]) -> int:
        return tokens_in(samples, self.policy.packed)

    def _split(self, samples: list[Sample], checkpointing: Checkpointing) -> tuple[list[list[Sample]], int]:
        """By the longer of a sample's prefixes, if a teacher reads another. Also returns the bytes for each token."""
        per_token = self.cost[checkpointing]
        own = {max(each, each.for_teacher(), key=len) if self.teacher else each: each for each in samples}
        if any(crosses(view, self.policy.rope_switch) for view in own):  # such a sample is read twice
            per_token *= 2
        # Each micro-batch computes its prompts anew, so long ones gain from larger micro-batches.
        shared = max((view.prefix.length for view in own if self.policy.packed), default=0)
        limit = min(self.performance.max_tokens_per_pass or max(self.ample, 4 * shared), self.allowance // per_token)
        batches = micro_batches(list(own), self.policy.packed, limit, self.performance.mini_batch_size)
        return [[own[view] for view in batch] for batch in batches], per_token

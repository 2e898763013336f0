"""Run a policy over rows, in passes that fit in memory."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rlft.arguments.optimization import PerformanceArguments
from rlft.backends.splitting import pass_tokens, rank_share, split_into_passes
from rlft.backends.transformers.optimizer import Optimizer
from rlft.errors import CollectiveError, RunError
from rlft.model.longrope import crosses
from rlft.model.memory import GIB, LOSS_WORKSPACE, free_bytes
from rlft.model.policy import Policy
from rlft.model.sharding import gathered_bytes, reshard
from rlft.trainer.rows import Row

logger = logging.getLogger(__name__)
T = TypeVar("T")
# Takes the passes, the idle passes that follow them and must leave no trace, and whether to recompute activations.
Work = Callable[[list[list[Row]], list[list[Row]], bool], T]

MOST_ACTIVATION_BYTES = {"cuda": 30 * GIB, "cpu": GIB}  # larger passes are no faster
FEWEST_EFFICIENT_TOKENS = 1024  # below this, recomputing activations costs less than small passes do


class Passes:
    """Chooses the size of a policy's passes from free memory, and makes them smaller when memory runs out."""

    def __init__(self, policy: Policy, performance: PerformanceArguments, optimizer: Optimizer) -> None:
        self.policy, self.performance, self.optimizer, self.mesh = policy, performance, optimizer, optimizer.mesh
        self.cost = policy.cost
        ample = max(MOST_ACTIVATION_BYTES[self.mesh.device.type] // self.cost.plain, 4 * FEWEST_EFFICIENT_TOKENS)
        self.max_tokens = performance.max_tokens_per_pass or ample
        self.reserved_bytes = LOSS_WORKSPACE + gathered_bytes(policy.model, self.mesh.layout)
        self._allowance: int | None = None

    def run(self, rows: Sequence[Row], work: Work[T], training: bool) -> T:
        """Call `work` on this rank's share of `rows`."""
        rows, mesh = [row for row in rows if row.loss_tokens], self.mesh
        if mesh.layout.sharded:
            return self._in_lockstep(rows, work, training)
        share = rank_share(rows, self.policy.packed, mesh.rank, mesh.size)
        return mesh.together(partial(self._alone, share, work, training), alone=True)

    def _in_lockstep(self, rows: list[Row], work: Work[T], training: bool) -> T:
        """Under FSDP2 every pass is collective. Each rank plans those of all, and idles until the busiest is done."""
        checkpointing, mesh = training and self._needs_checkpointing(rows), self.mesh
        shares = (rank_share(rows, self.policy.packed, rank, mesh.size) for rank in range(mesh.size))
        plans = [self._split(share, self._bytes_per_token(training, checkpointing)) for share in shares]
        idle = [[min(rows, key=len)] for _ in range(max(map(len, plans)) - len(plans[mesh.rank]))]
        try:
            result = work(plans[mesh.rank], idle, checkpointing)
        except torch.OutOfMemoryError as error:
            largest = max(map(self._tokens, plans[mesh.rank]), default=0)
            raise CollectiveError(
                f"Out of memory in passes of up to {largest:,} tokens, which FSDP2 cannot repeat. "
                "Resume with a lower --max_tokens_per_pass, --gradient_checkpointing true or --fsdp_offload true."
            ) from error
        reshard(self.policy.lm)
        return result

    def _alone(self, rows: list[Row], work: Work[T], training: bool) -> T:
        """Starts over if memory runs out."""
        while True:
            checkpointing = training and self._needs_checkpointing(rows)
            per_token = self._bytes_per_token(training, checkpointing)
            passes = self._split(rows, per_token)
            try:
                return work(passes, [], checkpointing)
            except torch.OutOfMemoryError as error:
                largest = max(passes, key=self._tokens, default=[])
                can_recompute = training and not checkpointing and self.performance.gradient_checkpointing is None
                if not largest or (max(map(len, passes)) == 1 and not can_recompute):
                    raise RunError(
                        "Out of memory with one completion in a pass. Lower --max_completion_length or --max_length, "
                        "train with LoRA, or spread the model over more GPUs."
                    ) from error
            self._allowance = min(self.allowance, per_token * self._tokens(largest)) * 2 // 3
            logger.warning("Out of memory: repeating the step in smaller passes, which gives the same update.")
            gc.collect()
            torch.cuda.empty_cache()

    def score(self, rows: Sequence[Row], temperature: float) -> tuple[list[Tensor], list[Tensor]]:
        """Each row's log-probs and entropies, on every rank."""

        def work(passes: list[list[Row]], idle: list[list[Row]], _: bool) -> list[tuple[list[Row], Tensor]]:
            return [(part, torch.stack(self.policy.score(part, temperature))) for part in passes + idle][: len(passes)]

        scores = self.collect(rows, self.run(rows, work, training=False), width=2)
        return [logprobs for logprobs, _ in scores], [entropy for _, entropy in scores]

    def collect(self, rows: Sequence[Row], results: list[tuple[list[Row], Tensor]], width: int) -> list[Tensor]:
        """Turn all ranks' [width, tokens] results per pass into one CPU tensor per row."""
        lengths = [row.loss_tokens for row in rows]
        whole = torch.zeros(width, sum(lengths))
        places = dict(zip(rows, whole.split(lengths, 1), strict=True))
        for part, values in results:
            for row, own in zip(part, values.cpu().split([row.loss_tokens for row in part], 1), strict=True):
                places[row].copy_(own)
        return list(self.mesh.sum(whole).split(lengths, 1))

    @property
    def allowance(self) -> int:
        """Bytes for activations. Measured at first use, once the engine holds its memory."""
        if self._allowance is None:
            device, layout = self.mesh.device, self.mesh.layout
            free = free_bytes(device)
            if device.type == "cuda":
                free -= self.optimizer.unallocated_bytes + self.reserved_bytes
            self._allowance = max(0, int(0.85 * (min(self.mesh.gather([free])) if layout.sharded else free)))
        return self._allowance

    def _needs_checkpointing(self, rows: list[Row]) -> bool:
        if self.performance.gradient_checkpointing is not None:
            return self.performance.gradient_checkpointing
        efficient = min(FEWEST_EFFICIENT_TOKENS, self._tokens(rows)) if self.mesh.device.type == "cuda" else 0
        return max([efficient, *map(len, rows)]) * self.cost.plain > self.allowance

    def _bytes_per_token(self, training: bool, checkpointing: bool) -> int:
        return self.cost.plain if training and not checkpointing else self.cost.checkpointed

    def _tokens(self, rows: list[Row]) -> int:
        return pass_tokens(rows, self.policy.packed) if rows else 0

    def _split(self, rows: list[Row], bytes_per_token: int) -> list[list[Row]]:
        if any(crosses(row, self.policy.rope_switch) for row in rows):  # such a row is read twice
            bytes_per_token *= 2
        limits = min(self.max_tokens, self.allowance // bytes_per_token), self.performance.mini_batch_size
        return split_into_passes(rows, self.policy.packed, *limits)

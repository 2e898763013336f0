"""Sample on one or more `rlft deploy` servers. The first rank sends the weights, and each rank its own requests."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from itertools import groupby
from threading import current_thread
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.arguments.parsing import notice
from rlft.arguments.rlhf import RLHFArguments
from rlft.engines.engine import Completion, Lost, Request, Sampling
from rlft.engines.ranks import gather_json
from rlft.engines.remote.connection import connect
from rlft.engines.server.protocol import SharedPrompt
from rlft.engines.server.staging import new_version, table_of
from rlft.engines.stop_words import cut_at_stop_word
from rlft.errors import RunError, UserError
from rlft.model.weights import adapter_weights, linear_adapter_rank, policy_weights
from rlft.runtime.workers import in_background

T = TypeVar("T")
ATTEMPTS = 3
# Ranks wait this long for the slowest one's rollout. A dead rank or a stalled server is noticed long before.
RANK_TIMEOUT = timedelta(hours=12)


class RemoteEngine:
    def __init__(
        self, args: RLHFArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int
    ) -> None:
        self.model, self.tokenizer, self.max_length = model, tokenizer, max_length
        self.servers = connect(args.engine)
        self.ranks = dist.new_group(backend="gloo", timeout=RANK_TIMEOUT) if args.batch.world_size > 1 else None
        self.rank = dist.get_rank() if self.ranks else 0
        self.samples_ahead, self.trainer_thread = args.grpo.async_generate, current_thread()
        self.version, self.joined, self.sends_adapter = "", False, False

    def sync_weights(self) -> None:
        self._retrying(self._send_policy)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        def sample() -> list[Completion]:
            if not self.joined:
                self._send_policy()
            return self._together(partial(self._sample, requests, sampling))

        # During an update the weights cannot be read, so the trainer asks again after it.
        during_update = self.samples_ahead and current_thread() is not self.trainer_thread
        completions = self._retrying(sample, attempts=1 if during_update else ATTEMPTS)
        return [cut_at_stop_word(self.tokenizer, sampling.stop_words, completion) for completion in completions]

    def close(self) -> None:
        for server in self.servers:
            server.close()
        if self.ranks:
            dist.destroy_process_group(self.ranks)
            self.ranks = None

    def _retrying(self, work: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        try:
            return work()
        except Lost as error:
            self.joined = False
            if attempts == 1:
                raise Lost(f"{error} See the server's log for the cause.") from None
            notice(f"{error} Waiting for it, to send the weights again.")
        except UserError as error:  # the run is under way, and must be saved
            raise RunError(str(error)) from None
        return self._retrying(work, attempts - 1)

    def _send_policy(self) -> None:
        if not self.joined:
            max_rank = self._together(self._meet, first=True)
            self.sends_adapter = 0 < linear_adapter_rank(self.model) <= max_rank
            if self.sends_adapter:  # the server may hold an earlier run's weights, and our base may be quantised
                self._send(partial(policy_weights, self.model, merge=False), stage=True, adapter=False)
        weights = adapter_weights if self.sends_adapter else policy_weights
        self._send(partial(weights, self.model), stage=not self.joined, adapter=self.sends_adapter)
        self.joined = True

    def _meet(self) -> int:
        """Wait for every server. Returns the largest adapter rank that all of them take."""
        infos = [server.meet(self.model.config) for server in self.servers]
        for server, info in zip(self.servers, infos, strict=True):
            server.check_context(info, self.max_length)
        return min(info.max_lora_rank for info in infos)

    def _send(self, read: Callable[[], Iterator[tuple[str, Tensor]]], stage: bool, adapter: bool) -> None:
        table = table_of(read(), adapter) if stage else None
        servers = self.servers if self.rank == 0 else []

        def send() -> str:
            tensors, version = read(), new_version()
            try:
                if table:
                    for server in servers:
                        server.stage(table)
                for name, tensor in tensors:
                    for server in servers:
                        server.write(name, tensor)
            finally:
                deque(tensors, maxlen=0)  # reading a sharded model is collective, so a failed rank reads on
            for server in servers:
                server.commit(version)
            return version

        self.version = self._together(send, first=True)

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """A group stays on one server, which then computes its prompt once."""
        runs = groupby(requests, key=lambda request: request.prompt_ids)
        groups = [SharedPrompt(prompt, tuple(request.seed for request in run)) for prompt, run in runs]
        count = len(self.servers)
        servers = self.servers[self.rank % count :] + self.servers[: self.rank % count]
        shares = [groups[-(-len(groups) * i // count) : -(-len(groups) * (i + 1) // count)] for i in range(count)]
        answers = [
            in_background(server.generate, self.version, sampling, share)
            for server, share in zip(servers, shares, strict=True)
            if share
        ]
        return [completion for answer in answers for completion in answer.result()]

    def _together(self, work: Callable[[], T], first: bool = False) -> T:
        """Run `work` on every rank, and fail on all if it fails on one. With `first`, all get rank 0's result."""
        if self.ranks is None:
            return work()
        result: Any = None
        try:
            result, failure = work(), None
        except (RunError, UserError) as error:
            failure = (type(error).__name__, str(error))
        outcomes = gather_json((result if first else None, failure), self.ranks)
        # A server that may come back counts last: another rank may know that it will not.
        for kind, message in sorted((failure for _, failure in outcomes if failure), key=lambda f: f[0] == "Lost"):
            raise (Lost if kind == "Lost" else RunError)(message)
        return outcomes[0][0] if first else result

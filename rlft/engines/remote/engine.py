"""Sample on one or more `rlft deploy` servers. The first rank sends the weights, and each rank its own requests."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, as_completed
from functools import partial
from itertools import chain

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlft.arguments.engine import EngineArguments
from rlft.data.sample import Prefix
from rlft.engines.engine import Completion, Engine, Request, Sampling, Weights
from rlft.engines.remote.connection import connect
from rlft.engines.server.protocol import SharedPrompt
from rlft.engines.server.staging import new_version, table_of
from rlft.engines.stop_words import cut_at_stop_word
from rlft.runtime.mesh import Mesh
from rlft.runtime.workers import in_background


class RemoteEngine(Engine):
    def __init__(
        self, args: EngineArguments, weights: Weights, tokenizer: PreTrainedTokenizerBase, max_length: int, mesh: Mesh
    ) -> None:
        super().__init__(mesh)
        self.weights, self.tokenizer, self.max_length, self.servers = weights, tokenizer, max_length, connect(args)
        self.update = ""  # the servers' name for the weights that they hold. It is random, unlike `version`
        self.sends_adapter = False

    def load_weights(self) -> None:
        if not self.joined:
            self.sends_adapter = self.mesh.on_main(self._meet) >= self.weights.adapter_rank > 0
            if self.sends_adapter:  # the server may hold an earlier run's weights, and our base may be quantised
                self._send(partial(self.weights.tensors, merge=False), stage=True, adapter=False)
        read = self.weights.adapter if self.sends_adapter else self.weights.tensors
        self._send(read, stage=not self.joined, adapter=self.sends_adapter)
        self.joined = True

    def step(self, new: list[Request]) -> Iterator[tuple[Request, Completion]]:
        """A group stays on one server, which then computes its prompt once."""
        batches: dict[Sampling, dict[Prefix, list[Request]]] = defaultdict(lambda: defaultdict(list))
        for request in new:
            batches[request.sampling][request.prefix].append(request)
        answers: dict[Future, list[list[Request]]] = {}
        for sampling, groups in batches.items():
            for first in range(min(len(groups), count := len(self.servers))):
                share = list(groups.values())[first::count]
                server = self.servers[(self.mesh.rank + len(answers)) % count]
                prompts = [SharedPrompt(each[0].prefix.token_ids, tuple(r.seed for r in each)) for each in share]
                answers[in_background(server.generate, self.update, sampling, prompts)] = share
        for answer in as_completed(answers):
            for request, completion in zip(chain(*answers[answer]), answer.result(), strict=True):
                yield request, cut_at_stop_word(self.tokenizer, request.sampling.stop_words, completion)

    def close(self) -> None:
        for server in self.servers:
            server.close()

    def _meet(self) -> int:
        """Wait for every server. Returns the largest adapter rank that all of them take."""
        infos = [server.meet(self.weights.config) for server in self.servers]
        for server, info in zip(self.servers, infos, strict=True):
            server.check_context(info, self.max_length)
        return min(info.max_lora_rank for info in infos)

    def _send(self, read: Callable[[], Iterator[tuple[str, Tensor]]], stage: bool, adapter: bool) -> None:
        table = table_of(read(), adapter) if stage else None
        servers, update = self.servers if self.mesh.is_main else [], self.mesh.on_main(new_version)

        def send() -> None:
            tensors = read()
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
                server.commit(update)

        self.mesh.together(send, stoppable=False)
        self.update = update

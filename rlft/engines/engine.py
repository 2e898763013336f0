"""The contract between the trainer and every sampling engine: token ids in, token ids out."""

import asyncio
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Condition, Lock
from typing import Any, Literal, Protocol

from torch import Tensor

from rlft.console import notice
from rlft.data.sample import Prefix
from rlft.errors import RunError, ServerLost, UserError
from rlft.runtime.event_loop import EventLoop
from rlft.runtime.mesh import Mesh

ATTEMPTS = 3  # to reach a server that was lost
# A step costs much the same for few requests as for many, so late ones get this share of the last step's time.
PATIENCE_SHARE, LEAST_PATIENCE = 0.25, 0.1


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Every value that shapes a sample. An engine inherits none from the model's generation config."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy, and reports log-probs at temperature 1
    top_p: float = 1.0
    top_k: int = 0  # 0 means all tokens
    stop_token_ids: tuple[int, ...] = ()
    stop_words: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """One completion to sample, from a random stream of its own."""

    prefix: Prefix
    seed: int  # in [0, 2**63)
    sampling: Sampling
    order: int = 0  # requests are batched by this and not by when they came, so that roundings repeat


@dataclass(frozen=True)
class Completion:
    """Exactly what was sampled: a stop token is included, and nothing is appended after a cut."""

    token_ids: list[int]
    # log softmax(logits / temperature) over the whole vocabulary, whatever top_p and top_k removed.
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    version: int = 0  # of the oldest weights that may have sampled it


class Weights(Protocol):
    """The policy as a back end shows it to an engine. Reading its tensors may be collective."""

    module: Any  # the transformers model on which the embedded engine samples
    config: Any
    dtype: Any
    count: int
    adapter_rank: int  # 0 unless the trained adapter is plain LoRA on linear layers
    breaks_tie: bool  # whether the adapter parts the head from the embedding

    def tensors(self, merge: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by their checkpoint names, with or without the adapter."""

    def adapter(self) -> Iterator[tuple[str, Tensor]]: ...

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and the optimizer's state that this rank holds."""


class Engine(ABC):
    """Coroutines ask for one completion at a time, and get it while a thread is in `finish` or `serve`.

    A subclass writes `step`. All ranks call `publish` and `finish` together, a rank without requests too.
    """

    lockstep = False  # whether a step is collective
    overlaps_update = True  # whether another thread may `serve` while the policy trains
    joined = False  # whether its servers know this trainer. All ranks learn together that one was lost

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.version = mesh, -1
        self._futures: dict[Request, asyncio.Future[Completion]] = {}
        self._waiting: list[Request] = []  # those that no step has taken yet
        self._changed, self._serving = Condition(), Lock()
        self._is_stale, self._patience, self._rejoined_at = False, LEAST_PATIENCE, -1

    @abstractmethod
    def step(self, new: list[Request]) -> Iterable[tuple[Request, Completion]]:
        """Take on these requests, make progress on all, and give those that have finished."""

    def load_weights(self) -> None:  # noqa: B027
        """Take the policy's present weights."""

    def awake(self) -> AbstractContextManager[None]:
        """Hold the memory that sampling needs."""
        return nullcontext()

    def paused(self) -> AbstractContextManager[None]:
        """Hold any sampling in the background that would slow the trainer."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Release memory, connections and child processes."""

    def publish(self, version: int) -> None:
        """Sample from the policy's present weights, under this version. An engine that has them does nothing."""
        if version != self.version:
            self.version, self._is_stale = version, True
            self._retrying(lambda: None, version)

    async def generate(self, request: Request) -> Completion:
        future: asyncio.Future[Completion] = asyncio.Future()
        with self._changed:
            self._futures[request], version = future, self.version
            self._waiting.append(request)
            self._changed.notify_all()
        return replace(await future, version=max(version, self._rejoined_at))

    def generate_all(self, requests: Sequence[Request]) -> list[Completion]:
        """For a caller without coroutines."""
        with closing(EventLoop()) as loop:
            self.finish(clients := loop.start(map(self.generate, requests)))
            return [client.result() for client in clients]

    def finish(self, clients: Sequence[Future], serving: Future | None = None, present: int = -1) -> None:
        """Sample until these coroutines have ended, unless another thread is `serving` them and succeeds.

        A server that was lost meanwhile gets the policy's weights, whose version is `present`.
        """
        background = [serving] if serving else []

        def work() -> None:
            if background:
                return self.mesh.together(background.pop().result, alone=True)
            with self.mesh.entered(self.awake()):
                return self.mesh.together(partial(self.serve, clients), alone=not self.lockstep)

        self._retrying(work, max(present, self.version))

    def serve(self, clients: Sequence[Future]) -> None:
        """Step until these coroutines have ended. Of several threads, the first steps for all until it is done."""
        live, ended = set(clients), list[Future]()

        def end(client: Future) -> None:
            with self._changed:
                live.discard(client)
                ended.append(client)
                if len(self._waiting) >= len(live):
                    self._changed.notify_all()

        for client in clients:
            client.add_done_callback(end)
        together: Any = self.mesh.together if self.lockstep else operator.call
        with self._serving:
            while True:
                new, is_live = together(partial(self._take, live, ended))
                states = [(is_live, bool(new) or len(self._futures) > len(self._waiting))]
                is_live, has_work = map(any, zip(*(self.mesh.gather(states) if self.lockstep else states), strict=True))
                if not is_live:
                    return
                if has_work:
                    together(partial(self._advance, new))

    def _take(self, live: set[Future], ended: list[Future]) -> tuple[list[Request], bool]:
        """An idle engine waits a little for the clients that are busy with their tools."""
        with self._changed:
            if len(self._futures) == len(self._waiting):
                self._changed.wait_for(lambda: len(self._waiting) >= len(live), self._patience)
            while ended:
                ended.pop(0).result()  # raises a client's failure
            if not live:
                return [], False
            new, self._waiting = sorted(self._waiting, key=lambda request: request.order), []
            return new, True

    def _advance(self, new: list[Request]) -> None:
        started = time.monotonic()
        try:
            finished = dict(self.step(new))
        except ServerLost:
            with self._changed:
                self._waiting = list(self._futures)
            raise
        with self._changed:
            results = {self._futures.pop(request): completion for request, completion in finished.items()}
        for loop in {future.get_loop() for future in results}:  # one wake-up for all
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, loop, results)
        self._patience = max(LEAST_PATIENCE, PATIENCE_SHARE * (time.monotonic() - started))

    def _retrying(self, work: Callable[[], None], present: int, attempts: int = ATTEMPTS) -> None:
        try:
            if self._is_stale:
                self.mesh.together(self.load_weights)
                self._is_stale = False
            return work()
        except UserError as error:  # the run is under way
            raise RunError(str(error)) from None
        except ServerLost as error:
            self._is_stale, self.joined, self.version, self._rejoined_at = True, False, present, present
            if attempts == 1:
                raise RunError(f"{error} See the server's log for the cause.") from None
            notice(f"{error} Waiting for it, to send the weights again.")
        return self._retrying(work, present, attempts - 1)


def _deliver(loop: asyncio.AbstractEventLoop, results: dict[asyncio.Future, Completion]) -> None:
    for future, completion in results.items():
        if future.get_loop() is loop and not future.cancelled():
            future.set_result(completion)

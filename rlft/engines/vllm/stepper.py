"""Step an in-process vLLM as requests come, and let it take new weights between two steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from threading import Lock
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlft.engines.engine import Completion, Request
from rlft.engines.stop_words import cut_at_stop_word
from rlft.engines.vllm import settings
from rlft.engines.vllm.multi_step import MultiStep, takes_multi_step


class _QuickList(list[int]):
    """vLLM wants its stop ids in a list, which it searches after every token."""

    def __init__(self, items: Sequence[int]) -> None:
        super().__init__(items)
        self._members = frozenset(items)

    def __contains__(self, item: object) -> bool:
        return item in self._members


class Stepper:
    def __init__(self, engine: Any, tokenizer: PreTrainedTokenizerBase, stream: torch.cuda.Stream | None) -> None:
        self.engine, self.tokenizer, self.stream = engine, tokenizer, stream
        core = engine.engine_core.engine_core
        self.multi_step = MultiStep(core) if takes_multi_step(core) else None
        self.running: dict[str, Request] = {}  # by vLLM's name for each
        self._held: list[Request] = []  # until no request of another temperature runs
        self._temperature = 1.0
        self._names = map(str, count())
        self._version = 0  # of the weights
        self._failure: Exception | None = None
        self._next_in_line, self._in_use = Lock(), Lock()

    def step(self, new: Sequence[Request], adapter: Any) -> list[tuple[Request, Completion]]:
        with torch.cuda.stream(self.stream), self.turn():
            self._held += new
            if self._held:
                self._admit(adapter)
            finished = [(self.running.pop(each.request_id), settings.completion(each)) for each in self._step()]
        return [(r, cut_at_stop_word(self.tokenizer, r.sampling.stop_words, each)) for r, each in finished]

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Running requests wait, and then go on from their cache. Later ones share no cache with them."""
        with self.turn():
            if self.stream:
                self.stream.synchronize()  # vLLM launches one step ahead
            self._version += 1
            yield

    @contextmanager
    def turn(self) -> Iterator[None]:
        """No other thread uses the engine meanwhile."""
        with self._next_in_line:  # or else the thread that steps would go on before a waiting one woke
            self._in_use.acquire()
        try:
            yield
        finally:
            self._in_use.release()

    def _admit(self, adapter: Any) -> None:
        from vllm.inputs import tokens_input

        if not self.running:
            self._temperature = self._held[0].sampling.temperature
            self.engine.collective_rpc("rlft_set_temperature", args=(self._temperature or 1.0,))
        held, self._held, stops = self._held, [], cache(_QuickList)
        for request in held:
            if request.sampling.temperature != self._temperature:
                self._held.append(request)
                continue
            self.running[name := next(self._names)] = request
            prompt = tokens_input(list(request.prefix.token_ids), cache_salt=str(self._version))
            params = settings.sampling_params(request)
            params.stop_token_ids = stops(request.sampling.stop_token_ids)
            self.engine.add_request(name, prompt, params, lora_request=adapter)

    def _step(self) -> list[Any]:
        if self._failure:  # another thread's, which may have lost tokens of any request
            raise self._failure
        try:
            return [result for result in self.engine.step() if result.finished]
        except Exception as error:
            self._failure = error
            raise

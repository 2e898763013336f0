"""Step an in-process vLLM for several batches at once, and let it take new weights between two steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from threading import Lock
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlft.engines.engine import Completion, Request, Sampling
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
        self._finished: dict[str, Any] = {}
        self._names = map(str, count())
        self._version = 0  # of the weights
        self._failure: Exception | None = None
        self._driving, self._next_in_line, self._in_use = Lock(), Lock(), Lock()

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: Any) -> list[Completion]:
        """Threads may call this at once, with one temperature. The first steps the engine for all, until it is done."""
        with torch.cuda.stream(self.stream):
            with self.turn():
                names = self._add(requests, sampling, adapter)
            with self._driving:
                for name in names:
                    while name not in self._finished:
                        with self.turn():
                            self._step()
        completions = [settings.completion(self._finished.pop(name)) for name in names]
        return [cut_at_stop_word(self.tokenizer, sampling.stop_words, completion) for completion in completions]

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

    def _add(self, requests: Sequence[Request], sampling: Sampling, adapter: Any) -> list[str]:
        from vllm.inputs import tokens_input

        self.engine.collective_rpc("rlft_set_temperature", args=(sampling.temperature or 1.0,))
        names, stops = [next(self._names) for _ in requests], _QuickList(sampling.stop_token_ids)
        for name, request in zip(names, requests, strict=True):
            prompt = tokens_input(list(request.prompt_ids), cache_salt=str(self._version))
            params = settings.sampling_params(request, sampling)
            params.stop_token_ids = stops
            self.engine.add_request(name, prompt, params, lora_request=adapter)
        return names

    def _step(self) -> None:
        if self._failure:  # another thread's, which may have lost tokens of any batch
            raise self._failure
        try:
            self._finished.update((result.request_id, result) for result in self.engine.step() if result.finished)
        except Exception as error:
            self._failure = error
            raise

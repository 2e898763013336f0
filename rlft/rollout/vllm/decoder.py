"""Step an in-process vLLM for several batches at once, and let it take new weights between two steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from threading import Lock
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlft.rollout.engine import Completion, Request, Sampling
from rlft.rollout.stop_words import cut_at_stop_word, stop_word_end
from rlft.rollout.vllm import settings
from rlft.rollout.vllm.bursts import Bursts, takes_bursts

WORD_CHECK_TOKENS = 8  # sampled between two searches for a stop word


@dataclass(slots=True)
class _Row:
    stop_token_ids: frozenset[int]
    stop_words: tuple[str, ...]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False


class Decoder:
    """The host's work per token bounds vLLM's speed, so this reads its core's outputs and finds the stops itself."""

    def __init__(self, engine: Any, tokenizer: PreTrainedTokenizerBase, stream: torch.cuda.Stream | None) -> None:
        self.engine, self.tokenizer, self.stream = engine, tokenizer, stream
        core = engine.engine_core.engine_core
        self.bursts = Bursts(core) if takes_bursts(core) else None
        self._running: dict[str, _Row] = {}
        self._names = map(str, count())
        self._version = 0  # of the weights
        self._failure: Exception | None = None
        self._driving, self._next_in_line, self._in_use = Lock(), Lock(), Lock()

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: Any) -> list[Completion]:
        """Threads may call this at once, with one temperature. The first steps the engine for all, until it is done."""
        with torch.cuda.stream(self.stream):
            with self.turn():
                rows = self._add(requests, sampling, adapter)
            with self._driving:
                for row in rows:
                    while not row.done:
                        with self.turn():
                            self._step()
        return [self._completion(row) for row in rows]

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

    def _add(self, requests: Sequence[Request], sampling: Sampling, adapter: Any) -> list[_Row]:
        from vllm.inputs import tokens_input

        self.engine.collective_rpc("rlft_set_temperature", args=(sampling.temperature or 1.0,))
        endless, stops = replace(sampling, stop_token_ids=(), stop_words=()), frozenset(sampling.stop_token_ids)
        checked = [
            self.engine.input_processor.process_inputs(
                next(self._names),
                tokens_input(list(request.prompt_ids), cache_salt=str(self._version)),
                settings.sampling_params(request, endless),
                supported_tasks=("generate",),
                lora_request=adapter,
            )
            for request in requests
        ]
        for request in checked:
            self._running[request.request_id] = _Row(stops, sampling.stop_words)
            self.engine.engine_core.add_request(request)
        return [self._running[request.request_id] for request in checked]

    def _step(self) -> None:
        if self._failure:  # another thread's, which may have lost tokens of any batch
            raise self._failure
        try:
            outputs = self.engine.engine_core.get_output().outputs
            ended = [output.request_id for output in outputs if self._extend(self._running[output.request_id], output)]
            self.engine.engine_core.abort_requests(ended)
        except Exception as error:
            self._failure = error
            raise
        for name in ended:
            self._running.pop(name).done = True

    def _extend(self, row: _Row, output: Any) -> bool:
        """Whether the row ends here."""
        if output.finished and str(output.finish_reason) != "length":
            raise RuntimeError(f"vLLM ended a completion with {str(output.finish_reason)!r}.")
        new, before = output.new_token_ids, len(row.token_ids)
        row.token_ids += new
        row.logprobs += output.new_logprobs.logprobs[:, 0].tolist()
        if output.finished or not row.stop_token_ids.isdisjoint(new):
            return True
        checked = before - before % WORD_CHECK_TOKENS
        if not row.stop_words or len(row.token_ids) < checked + WORD_CHECK_TOKENS:
            return False
        return stop_word_end(self.tokenizer, row.stop_words, row.token_ids, checked) is not None

    def _completion(self, row: _Row) -> Completion:
        """A burst may have sampled past a stop token."""
        end = next((i for i, token in enumerate(row.token_ids, 1) if token in row.stop_token_ids), None)
        completion = Completion(row.token_ids[:end], row.logprobs[:end], "stop" if end else "length")
        return cut_at_stop_word(self.tokenizer, row.stop_words, completion)

"""Let vLLM decode several tokens for each run of its scheduler, whose work per request costs more than the GPU's.

The scheduler books such a multi-step as draft tokens that are all accepted. The worker runs it token by token.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

RELEASES = SpecifierSet(">=0.26,<0.33", prereleases=True)  # whose scheduler has been tested with multi-steps
MOST_STEPS = 8
RAMP = 4  # an ending is seen up to two multi-steps late, so a multi-step is at most this fraction of the tokens so far


class MultiStep:
    """Takes the place of three methods of an in-process engine core, which must pass `takes_multi_step`."""

    def __init__(self, core: Any) -> None:
        self.longest = MOST_STEPS
        self.scheduler, executor = core.scheduler, core.model_executor
        self._schedule, self.scheduler.schedule = self.scheduler.schedule, self.schedule
        self._execute, executor.execute_model = executor.execute_model, self.execute_model
        self._sample, executor.sample_tokens = executor.sample_tokens, self.sample_tokens
        self._length = 1
        self._launched: list[Any] = []  # this multi-step's steps, as futures
        self._latest: Any = None

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._length = self._next_length()
        for request in self.scheduler.running:
            request.spec_token_ids = [-1] * (self._length - 1)
        return self._schedule(*args, **kwargs)

    def execute_model(self, plan: Any, non_block: bool = False) -> Any:
        self._launched = []
        if self._length > 1 and plan.num_scheduled_tokens:
            *early, plan = _steps(plan, self._length)
            for step in early:
                self._execute(step, non_block=True)
                self._launch(None)
        return self._execute(plan, non_block=non_block)

    def sample_tokens(self, grammar: Any, non_block: bool = False) -> Any:
        self._launch(grammar)
        result = partial(_merged, self._launched)
        return SimpleNamespace(result=result) if non_block else result()

    def _next_length(self) -> int:
        """Only when all requests decode, and all have room for the whole multi-step."""
        scheduler, running = self.scheduler, self.scheduler.running
        _, waiting = scheduler.get_request_counts()
        if waiting or not running or any(request.is_prefill_chunk for request in running):
            return 1
        ends = (min(request.num_prompt_tokens + request.max_tokens, scheduler.max_model_len) for request in running)
        room = min(end - 1 - request.num_computed_tokens for end, request in zip(ends, running, strict=True))
        budget = scheduler.max_num_scheduled_tokens // len(running)
        return max(1, min(self.longest, running[0].num_output_tokens // RAMP, room, budget))

    def _launch(self, grammar: Any) -> None:
        """The worker's input buffers allow the host to be one step ahead of the GPU, and no more."""
        earlier, self._latest = self._latest, self._sample(grammar, non_block=True)
        self._launched.append(self._latest)
        if earlier:
            earlier.result()


def takes_multi_step(core: Any) -> bool:
    """Recurrent state has a place only where a scheduled step ends. The rest would take the steps for real drafts."""
    if version("vllm") not in RELEASES:
        return False
    from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

    config, scheduler = core.vllm_config, core.scheduler
    specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
    return (
        bool(specs)
        and all(isinstance(spec, FullAttentionSpec | SlidingWindowSpec) for spec in specs)
        and not (config.speculative_config or scheduler.connector or scheduler.log_stats)
        and config.parallel_config.pipeline_parallel_size == 1
    )


def _steps(plan: Any, length: int) -> Iterator[Any]:
    """The first step brings the multi-step's new cache blocks, and the news of requests that have ended."""
    if set(plan.num_scheduled_tokens.values()) != {length}:
        raise RuntimeError("its scheduler split a multi-step of decoding steps.")
    rows = plan.scheduled_cached_reqs
    one_each = {
        "num_scheduled_tokens": dict.fromkeys(rows.req_ids, 1),
        "total_num_scheduled_tokens": len(rows.req_ids),
        "scheduled_spec_decode_tokens": {},
        "num_common_prefix_blocks": plan.num_common_prefix_blocks,
    }
    yield replace(plan, **one_each)
    for done in range(1, length):
        later = replace(
            rows,
            new_block_ids=[None] * len(rows.req_ids),
            num_computed_tokens=[count + done for count in rows.num_computed_tokens],
            num_output_tokens=[count + done for count in rows.num_output_tokens],
        )
        yield replace(plan.make_empty(), scheduled_cached_reqs=later, **one_each)


def _merged(futures: list[Any]) -> Any:
    """The steps' outputs as one, with each request's tokens adjacent."""
    *_, last = outputs = [future.result() for future in futures]
    if len(outputs) == 1:
        return last
    orders = [[output.req_id_to_index[name] for name in last.req_ids] for output in outputs]
    arrays = {}
    for name in ("logprob_token_ids", "logprobs", "sampled_token_ranks"):
        steps = [getattr(output.logprobs, name)[order] for output, order in zip(outputs, orders, strict=True)]
        arrays[name] = np.stack(steps, axis=1).reshape(-1, *steps[0].shape[1:])
    token_ids = arrays["logprob_token_ids"][:, 0]  # the sampled token comes first
    starts = list(range(0, len(token_ids) + 1, len(outputs)))
    logprobs = last.logprobs._replace(**arrays, cu_num_generated_tokens=starts)
    return replace(last, sampled_token_ids=token_ids.reshape(-1, len(outputs)).tolist(), logprobs=logprobs)

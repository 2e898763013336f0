"""vLLM inside each training process, on the GPU that trains."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlft.arguments.parsing import notice
from rlft.arguments.rlhf import RLHFArguments
from rlft.engines.engine import Completion, Request, Sampling
from rlft.engines.parking import parked
from rlft.engines.ranks import gather_json
from rlft.engines.vllm import settings
from rlft.engines.vllm.memory import memory_options
from rlft.engines.vllm.stepper import Stepper
from rlft.errors import RunError, UserError
from rlft.model.loading import tokenizer_source
from rlft.model.pinning import ExactPinning
from rlft.model.weights import adapter_weights, linear_adapter_rank, policy_weights


class ColocatedEngine:
    """With a sleep level, vLLM is awake only inside `generate`, and takes the policy's weights as it wakes.

    Without one, and without tensor parallelism, threads may call `generate` and `sync_weights` while it samples.
    """

    def __init__(
        self, args: RLHFArguments, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int
    ) -> None:
        self.args, self.model = args.engine, model
        self.alone = args.batch.world_size == 1
        self.lora_rank = linear_adapter_rank(model) if self.args.vllm_enable_lora else 0
        if self.args.vllm_enable_lora and not self.lora_rank:
            notice("--vllm_enable_lora has no effect: vLLM only takes an adapter on linear layers.")
        self.sleep_level = self.args.sleep_level if torch.cuda.is_available() else 0
        if self.lora_rank and self.sleep_level == 2:
            notice("Using --sleep_level 1: with --vllm_enable_lora the base weights never change, so they are kept.")
            self.sleep_level = 1
        self._stale = True

        settings.set_environment(one_machine=self.alone)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the worker reads the trainer's tensors
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        options = self._options(args, max_length)
        with _reported("start"):
            from vllm import LLM

            # vLLM relies on the stream that it started on, whichever thread calls it later.
            stream = torch.cuda.Stream() if torch.cuda.is_available() else None
            with torch.cuda.stream(stream):
                self.llm = LLM(**options)
            self.stepper = Stepper(self.llm.llm_engine, tokenizer, stream)
            if self.lora_rank:  # the trainer's base may be quantised
                self.llm.collective_rpc("rlft_load", args=(policy_weights(model, merge=False), False))
            self._sleep()

    def sync_weights(self) -> None:
        if self.sleep_level:
            self._stale = True
        else:
            with _reported("take the weights"):
                self.load_weights()

    def load_weights(self) -> None:
        tensors = self._weights()
        try:
            with self.stepper.changing_weights():
                self.llm.collective_rpc("rlft_load", args=(tensors, bool(self.lora_rank)))
        finally:
            deque(tensors, maxlen=0)  # reading a sharded model is collective, so a failed rank reads on
        self._stale = False

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        everyone, start = self._with_peers(requests)
        with _reported("sample"), self.awake():
            adapter = settings.adapter_request() if self.lora_rank else None
            return self.stepper.generate(everyone, sampling, adapter)[start : start + len(requests)]

    def paused(self) -> AbstractContextManager[None]:
        """Hold the threads that sample, if they step token by token: they would take the interpreter from a pass."""
        return nullcontext() if self.stepper.multi_step else self.stepper.turn()

    def close(self) -> None:
        if self.sleep_level:  # asleep, vLLM would release its memory a second time, and report a CUDA error
            with suppress(RuntimeError):  # there may be no room to wake
                torch.cuda.empty_cache()
                self.llm.wake_up()
        core = self.llm.llm_engine.engine_core
        if self.alone:
            core.shutdown()
        else:  # the above would also destroy the trainer's process group, and newer releases call it at exit
            self.llm.collective_rpc("shutdown")
            if hasattr(core, "_finalizer"):
                core._finalizer.detach()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """The weights come back first, and the cache only once the trained model has made room."""
        try:
            self._wake("weights")
        except Exception:
            deque(self._weights() if self._stale else (), maxlen=0)  # as the other ranks do
            raise
        if self._stale:
            self.load_weights()
        with parked(self.model.parameters() if self.args.offload_model else ()):
            self._wake("kv_cache")
            try:
                yield
            finally:
                if self.sleep_level:
                    self._stale = self.sleep_level == 2
                    self._sleep()

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return adapter_weights(self.model) if self.lora_rank else policy_weights(self.model)

    def _sleep(self) -> None:
        if self.sleep_level:
            with ExactPinning():
                self.llm.sleep(self.sleep_level)

    def _wake(self, part: str) -> None:
        if self.sleep_level:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            self.llm.wake_up([part])

    def _with_peers(self, requests: Sequence[Request]) -> tuple[list[Request], int]:
        """Ranks that share a copy of the model sample all their requests together. Also returns where ours start."""
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        if group.world_size == 1:
            return list(requests), 0
        shares = gather_json([(request.prompt_ids, request.seed) for request in requests], group.cpu_group)
        everyone = [Request(tuple(prompt_ids), seed) for prompt_ids, seed in chain(*shares)]
        return everyone, sum(map(len, shares[: group.rank_in_group]))

    def _options(self, args: RLHFArguments, max_length: int) -> dict[str, Any]:
        if (limit := self.args.vllm_max_model_len or max_length) < max_length:
            raise UserError(
                f"--vllm_max_model_len {limit} is less than the {max_length} tokens that a prompt and its completion "
                "may need. Drop it, or lower --max_length or --max_completion_length."
            )
        rows = args.batch.rollout_rows * self.args.vllm_tensor_parallel_size // args.batch.world_size
        rows *= 2 if args.grpo.async_generate else 1  # one rollout starts while the last one ends
        sized_by_us = torch.cuda.is_available() and self.args.vllm_gpu_memory_utilization is None
        return settings.engine_options(
            self.args,
            self.lora_rank and max(self.lora_rank, self.args.vllm_max_lora_rank),
            model=args.model.model,
            tokenizer=tokenizer_source(args.model),
            tokenizer_mode="hf",
            revision=args.model.model_revision,
            trust_remote_code=args.model.trust_remote_code,
            dtype=str(self.model.dtype).removeprefix("torch."),
            max_model_len=max_length,
            max_num_seqs=min(max(rows, 64), 512),
            enable_sleep_mode=bool(self.sleep_level),
            distributed_executor_backend="uni" if self.alone else "external_launcher",
            seed=0,  # ranks that share a model must agree; every request brings its own
            generation_config="vllm",
            use_tqdm_on_load=False,
            **(memory_options(self.args, self.model, max(rows, 64), limit) if sized_by_us else {}),
        )


@contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        raise RunError(
            f"vLLM failed to {action}: {type(error).__name__}: {error}\n"
            "Set VLLM_LOGGING_LEVEL=INFO for its log, or drop --use_vllm to sample with the embedded engine."
        ) from error

"""vLLM inside each training process, on the GPU that trains."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, starmap
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlft.arguments.rlhf import RLHFArguments
from rlft.console import notice
from rlft.data.sample import Prefix
from rlft.engines.engine import Completion, Engine, Request, Sampling, Weights
from rlft.engines.parking import parked
from rlft.engines.vllm import settings
from rlft.engines.vllm.memory import memory_options
from rlft.engines.vllm.stepper import Stepper
from rlft.errors import RunError, UserError
from rlft.model.loading import tokenizer_source
from rlft.model.pinning import ExactPinning
from rlft.runtime.mesh import Mesh


class ColocatedEngine(Engine):
    """With a sleep level, vLLM takes the policy's weights as it wakes.

    Without one, and without tensor parallelism, it can sample on another thread and take weights meanwhile.
    """

    def __init__(
        self, args: RLHFArguments, weights: Weights, tokenizer: PreTrainedTokenizerBase, max_length: int, mesh: Mesh
    ) -> None:
        super().__init__(mesh)
        self.args, self.weights, self.alone = args.engine, weights, mesh.size == 1
        self.peers = mesh.split(replica=-1, tensor=self.args.vllm_tensor_parallel_size)["tensor"]
        self.lockstep = self.peers.size > 1
        self.lora_rank = weights.adapter_rank if self.args.vllm_enable_lora else 0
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
                self.llm.collective_rpc("rlft_load", args=(weights.tensors(merge=False), False))
            self._sleep()

    def load_weights(self) -> None:
        self._stale = True
        if not self.sleep_level:
            self._load()

    def _load(self) -> None:
        tensors = self._weights()
        try:
            with _reported("take the weights"), self.stepper.changing_weights():
                self.llm.collective_rpc("rlft_load", args=(tensors, bool(self.lora_rank)))
        finally:
            deque(tensors, maxlen=0)  # reading a sharded model is collective, so a failed rank reads on
        self._stale = False

    def step(self, new: list[Request]) -> list[tuple[Request, Completion]]:
        adapter = settings.adapter_request() if self.lora_rank else None
        with _reported("sample"):
            if not self.lockstep:
                return self.stepper.step(new, adapter)
            # Ranks that share a copy of the model sample all their requests together, to the end.
            parts = self.peers.gather([[(r.prefix.token_ids, r.seed, vars(r.sampling)) for r in new]])
            shares = [new if rank == self.peers.rank else starmap(_request, part) for rank, part in enumerate(parts)]
            everyone = list(chain(*shares))
            finished = dict(self.stepper.step(everyone, adapter) if everyone else ())
            while len(finished) < len(everyone):
                finished.update(self.stepper.step([], adapter))
        return [(request, finished[request]) for request in new]

    def paused(self) -> AbstractContextManager[None]:
        """Hold the threads that sample, if they step token by token: they would take the GIL from the update."""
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
        model, optimizer = self.weights.resident()
        # An fp32 weight is its own master.
        with _reported("wake or sleep"), parked(optimizer if self.args.offload_optimizer else (), keep=model):
            try:
                self._wake("weights")
            except Exception:
                deque(self._weights() if self._stale else (), maxlen=0)  # as the other ranks do
                raise
            if self._stale:
                self._load()
            with parked(model if self.args.offload_model else ()):
                self._wake("kv_cache")
                try:
                    yield
                finally:
                    if self.sleep_level:
                        self._stale = self.sleep_level == 2
                        self._sleep()

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.weights.adapter() if self.lora_rank else self.weights.tensors()

    def _sleep(self) -> None:
        if self.sleep_level:
            with ExactPinning():
                self.llm.sleep(self.sleep_level)

    def _wake(self, part: str) -> None:
        if self.sleep_level:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            self.llm.wake_up([part])

    def _options(self, args: RLHFArguments, max_length: int) -> dict[str, Any]:
        if (limit := self.args.vllm_max_model_len or max_length) < max_length:
            raise UserError(
                f"--vllm_max_model_len {limit} is less than the {max_length} tokens that a prompt and its completion "
                "may need. Drop it, or lower --max_length or --max_completion_length."
            )
        samples = args.batch.rollout_rows * self.args.vllm_tensor_parallel_size // args.batch.world_size
        samples = max(64, samples * (1 + args.grpo.async_generate))  # one rollout starts while the last one ends
        sized_by_us = torch.cuda.is_available() and self.args.vllm_gpu_memory_utilization is None
        return settings.engine_options(
            self.args,
            self.lora_rank and max(self.lora_rank, self.args.vllm_max_lora_rank),
            model=args.model.model,
            tokenizer=tokenizer_source(args.model),
            tokenizer_mode="hf",
            revision=args.model.model_revision,
            trust_remote_code=args.model.trust_remote_code,
            dtype=str(self.weights.dtype).removeprefix("torch."),
            max_model_len=max_length,
            max_num_seqs=min(samples, 512),
            enable_sleep_mode=bool(self.sleep_level),
            distributed_executor_backend="uni" if self.alone else "external_launcher",
            seed=0,  # ranks that share a model must agree; every request brings its own
            generation_config="vllm",
            use_tqdm_on_load=False,
            **(memory_options(self.args, self.weights, samples, limit) if sized_by_us else {}),
        )


def _request(token_ids: list[int], seed: int, sampling: dict[str, Any]) -> Request:
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in sampling.items()}
    return Request(Prefix.of(token_ids), seed, Sampling(**values))  # type: ignore[arg-type]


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

"""rlft's options and sampling contract in vLLM's terms. vLLM is imported late, since it reads variables on import."""

import os
from typing import Any

import torch
from transformers import PreTrainedConfig

from rlft.arguments.engine import BackendArguments
from rlft.engines.engine import Completion, Request
from rlft.errors import UserError
from rlft.model.layers import rope_switch

ADAPTER_NAME, ADAPTER_ID = "rlft-policy", 2**30  # clear of the ids that vLLM gives to served adapters
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
CPU_CACHE_BYTES = 2**30
SERVER_PID = "RLFT_SERVER_PID"  # the variable that names a server to its workers
# The log-probs and the weight updates depend on these.
FIXED = {"worker_extension_cls": "rlft.engines.vllm.worker.Extension", "logprobs_mode": "raw_logprobs"}


def set_environment(one_machine: bool) -> None:
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if one_machine:  # keeps the workers' own traffic off the network
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if not torch.accelerator.is_available():
        defaults |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def engine_options(args: BackendArguments, lora_rank: int, **defaults: Any) -> dict[str, Any]:
    """vLLM's engine arguments: `defaults`, overridden by the user's options. A `lora_rank` of 0 turns adapters off."""
    options = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "tensor_parallel_size": args.vllm_tensor_parallel_size,
        "max_model_len": args.vllm_max_model_len,
        "max_num_seqs": args.vllm_max_num_seqs,
        "enforce_eager": args.vllm_enforce_eager or not torch.accelerator.is_available(),
        "enable_prefix_caching": args.vllm_enable_prefix_caching,
    }
    if lora_rank > LORA_RANKS[-1]:
        raise UserError(f"vLLM takes adapters up to rank {LORA_RANKS[-1]}. Drop --vllm_enable_lora to merge this one.")
    if lora_rank:
        options |= {"enable_lora": True, "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= lora_rank)}
    if not torch.accelerator.is_available():
        defaults["enable_chunked_prefill"] = False  # on a CPU it crashes on a request with a seed
        if args.vllm_gpu_memory_utilization is None:
            defaults["kv_cache_memory_bytes"] = CPU_CACHE_BYTES  # vLLM would claim nine tenths of the host's memory
    extra = {name.replace("-", "_"): value for name, value in (args.vllm_engine_kwargs or {}).items()}
    if clashes := sorted(extra.keys() & FIXED):
        raise UserError(f"--vllm_engine_kwargs cannot set {clashes[0]}: rlft depends on its own value.")
    given = {name: value for name, value in options.items() if value is not None}
    return {name: value for name, value in (defaults | given | extra | FIXED).items() if value is not None}


def check_vllm_context(config: PreTrainedConfig, max_model_len: int, remedy: str) -> None:
    """Keep vLLM on LongRoPE's short factors. It cannot change factors within a sequence, as the model does."""
    if (switch := rope_switch(config)) and max_model_len > switch:
        raise UserError(
            f"With a context of {max_model_len} tokens vLLM takes LongRoPE's long factors for every sequence, while "
            f"the model takes its short ones up to {switch} tokens. {remedy} --vllm_max_model_len {switch}."
        )


def sampling_params(request: Request) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = request.sampling
    return SamplingParams(
        seed=request.seed,
        max_tokens=sampling.max_tokens,
        temperature=1.0 if sampling.temperature else 0.0,  # the worker has divided the logits already
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        ignore_eos=True,  # only the ids below end a completion
        stop_token_ids=list(sampling.stop_token_ids),
        stop=list(sampling.stop_words),
        detokenize=bool(sampling.stop_words),
        skip_special_tokens=False,
        logprobs=0,
        flat_logprobs=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,  # it serves one request
    )


def adapter_request(path: str = os.devnull, **more: Any) -> Any:
    """Once the adapter is loaded, vLLM finds it by its id."""
    from vllm.lora.request import LoRARequest

    return LoRARequest(ADAPTER_NAME, ADAPTER_ID, path, **more)


def completion(result: Any) -> Completion:
    (output,) = result.outputs
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a completion with {output.finish_reason!r}.")
    return Completion(list(output.token_ids), output.logprobs.logprobs[:], output.finish_reason)

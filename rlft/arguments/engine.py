"""Which engine samples the completions, and how it is set up."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Literal
from urllib.parse import urlsplit

from rlft.arguments.fields import Arguments, option

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
API_KEY_VARIABLE = "RLFT_API_KEY"


class BackendArguments(Arguments):
    """vLLM and LMDeploy"""

    vllm_gpu_memory_utilization: float | None = option(
        None,
        "Share of each GPU's memory that vLLM takes. Default: 0.9 for a server; when colocated, what a rollout needs.",
        above=0,
        at_most=1,
        aliases=("gpu_memory_utilization",),
    )
    vllm_tensor_parallel_size: int = option(
        1, "GPUs that share one copy of the model in vLLM.", at_least=1, aliases=("tensor_parallel_size",)
    )
    vllm_max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its completion. Default: the model's; when colocated, what the run needs.",
        at_least=2,
        aliases=("max_model_len",),
    )
    vllm_max_num_seqs: int | None = option(
        None, "The most completions that vLLM samples at once.", at_least=1, aliases=("max_num_seqs",)
    )
    vllm_enforce_eager: bool = option(
        False, "Skip compiling and CUDA graphs: starts sooner, samples slower.", aliases=("enforce_eager",)
    )
    vllm_enable_prefix_caching: bool = option(
        True, "Compute a prompt once for all its completions.", aliases=("enable_prefix_caching",)
    )
    vllm_enable_lora: bool = option(
        False, "Give vLLM the adapter instead of merged weights: less to send, but slower to sample."
    )
    vllm_max_lora_rank: int = option(
        16, "The largest adapter rank that vLLM takes. When colocated, it grows to fit the adapter.", at_least=1
    )
    vllm_engine_kwargs: dict | None = option(None, "More of vLLM's engine arguments, as JSON.")
    lmdeploy_session_len: int | None = option(
        None, "The most tokens in a prompt and its completion. Default: the model's.", at_least=2
    )
    lmdeploy_cache_max_entry_count: float = option(
        0.8, "Share of the free GPU memory that LMDeploy takes for its cache.", above=0, below=1
    )


class EngineArguments(BackendArguments):
    """Engine"""

    use_vllm: bool = option(False, "Sample with vLLM instead of the embedded engine.")
    use_lmdeploy: bool = option(False, "Sample on a server started with `rlft deploy --infer_backend lmdeploy`.")
    vllm_mode: Literal["colocate", "server"] | None = option(
        None, "Run vLLM in each training process, or join `rlft deploy`. Default: server if one is named."
    )
    sleep_level: Literal[0, 1, 2] = option(
        0, "During the update, colocated vLLM keeps its memory (0), moves its weights to the host (1) or drops all (2)."
    )
    offload_model: bool = option(False, "Move the trained model to the host while colocated vLLM samples.")
    offload_optimizer: bool = option(False, "Move the optimizer's state to the host while colocated vLLM samples.")
    vllm_server_host: tuple[str, ...] = option((), f"Hosts of the servers. Default: {DEFAULT_HOST}.")
    vllm_server_port: tuple[int, ...] = option((DEFAULT_PORT,), "Their ports: one for all hosts, or one each.")
    vllm_server_base_url: tuple[str, ...] = option((), "URLs of the servers, instead of hosts and ports.")
    vllm_server_api_key: str | None = option(None, f"The servers' key. Default: ${API_KEY_VARIABLE}.", secret=True)
    vllm_server_timeout: float = option(
        240.0, "Seconds to wait for a server that is starting, restarting or making no progress.", above=0
    )

    @property
    def mode(self) -> Literal["embedded", "colocate", "server"]:
        if self.use_lmdeploy:
            return "server"
        if not self.use_vllm:
            return "embedded"
        named = self.changed("vllm_server_host", "vllm_server_port", "vllm_server_base_url")
        return self.vllm_mode or ("server" if named else "colocate")

    @property
    def server_key(self) -> str | None:
        return self.vllm_server_api_key or os.environ.get(API_KEY_VARIABLE) or None

    @property
    def server_urls(self) -> list[str]:
        if self.vllm_server_base_url:
            return [url.rstrip("/").removesuffix("/v1") for url in self.vllm_server_base_url]
        hosts, ports = self.vllm_server_host or (DEFAULT_HOST,), self.vllm_server_port
        count = max(len(hosts), len(ports))
        return [server_url(hosts[i % len(hosts)], ports[i % len(ports)]) for i in range(count)]

    def problems(self) -> Iterator[str]:
        if {"hf_token", "hf-token"} & set(self.vllm_engine_kwargs or ()):
            yield "A token in --vllm_engine_kwargs would be saved with the run. Set the variable HF_TOKEN instead."
        if self.use_vllm and self.use_lmdeploy:
            yield "--use_vllm and --use_lmdeploy are both true. Choose one."
        if self.use_lmdeploy and self.vllm_mode == "colocate":
            yield "LMDeploy needs an environment of its own, so it cannot be colocated. Drop --vllm_mode."
        if self.mode == "server":
            yield from self._server_problems()

    def _server_problems(self) -> Iterator[str]:
        hosts, ports = len(self.vllm_server_host), len(self.vllm_server_port)
        if self.vllm_server_base_url and self.changed("vllm_server_host", "vllm_server_port"):
            yield "Give --vllm_server_base_url, or --vllm_server_host and --vllm_server_port, but not both."
        elif not ports or (min(hosts, ports) > 1 and hosts != ports):
            yield f"--vllm_server_port has {ports} values for {hosts or 1} hosts. Give one port, or one for each host."
        elif len(set(self.server_urls)) < len(self.server_urls):
            yield f"A server is named twice in {' '.join(self.server_urls)}. Name each once."
        elif not all(map(_is_server_url, self.server_urls)):
            yield (
                "A server's address must look like --vllm_server_base_url http://HOST:8000, or "
                "--vllm_server_host HOST --vllm_server_port 8000. A key goes in --vllm_server_api_key."
            )
        yield from key_problems("--vllm_server_api_key", self.server_key)

    def async_problems(self, max_staleness: int) -> Iterator[str]:
        """What keeps this engine from sampling so many batches ahead."""
        if self.mode != "embedded" and max_staleness > 1:
            yield "vLLM and LMDeploy sample one batch ahead. Drop --max_staleness, or use the embedded engine."
        if self.mode == "colocate":
            for name in self.changed("sleep_level", "offload_", "vllm_tensor_parallel_size"):
                yield f"--async_generate samples during the update, which colocated vLLM cannot do with --{name}."

    def notices(self) -> Iterator[str]:
        """Yield a line for each option that has no effect with the chosen engine."""
        backend = {field.name for field in fields(BackendArguments)}
        for name in self.changed("vllm_", "lmdeploy_", "sleep_level", "offload_"):
            for_server = name.startswith("vllm_server_")
            if self.mode == "embedded":
                yield f"--{name} has no effect without --use_{'lmdeploy' if 'lmdeploy' in name else 'vllm'} true."
            elif self.mode == "colocate":
                if for_server or name.startswith("lmdeploy_"):
                    yield f"--{name} has no effect with --vllm_mode colocate."
            elif name in backend:
                yield f"--{name} has no effect on a running server. Start the server with `rlft deploy --{name} ...`."
            elif not for_server and name != "vllm_mode":
                yield f"--{name} has no effect with a server; it belongs to --vllm_mode colocate."


def server_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def key_problems(flag: str, key: str | None) -> Iterator[str]:
    # HTTP libraries quote a header that they refuse, which would put the key in a log.
    if key and not re.fullmatch(r"[!-~]+", key):
        yield f"The key in {flag} or ${API_KEY_VARIABLE} must be printable ASCII without spaces."


def _is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and "@" not in url
    except ValueError:
        return False

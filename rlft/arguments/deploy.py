"""The options of `rlft deploy`."""

import os
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path
from typing import Literal

from rlft.arguments.data import TemplateArguments
from rlft.arguments.engine import API_KEY_VARIABLE, DEFAULT_HOST, DEFAULT_PORT, BackendArguments, key_problems
from rlft.arguments.fields import Arguments, option
from rlft.arguments.model import ModelArguments


class DeployArguments(Arguments):
    """Server"""

    infer_backend: Literal["vllm", "lmdeploy"] = option("vllm", "The engine that serves.")
    host: str = option(DEFAULT_HOST, "Address to listen on. Any but loopback needs a key.")
    port: int = option(DEFAULT_PORT, "Port to listen on.", at_least=1, at_most=65535)
    api_key: str | None = option(None, f"Key for every route but /health. Default: ${API_KEY_VARIABLE}.", secret=True)
    served_model_name: str | None = option(None, "The name that clients ask for. Default: the last part of --model.")
    ssl_keyfile: str | None = option(None, "Private key for HTTPS.")
    ssl_certfile: str | None = option(None, "Certificate for HTTPS.")
    tool_call_parser: str | None = option(
        None,
        "The engine's parser for tool calls, such as hermes. Default: the one that fits the chat template.",
        aliases=("vllm_tool_call_parser",),
    )
    vllm_reasoning_parser: str | None = option(
        None,
        "vLLM's parser that gives reasoning apart from the reply, such as qwen3.",
        aliases=("reasoning_parser",),
        only_if={"infer_backend": ("vllm",)},
    )

    model: ModelArguments
    template: TemplateArguments
    backend: BackendArguments

    @property
    def key(self) -> str | None:
        return self.api_key or os.environ.get(API_KEY_VARIABLE) or None

    @property
    def name(self) -> str:
        return self.served_model_name or Path(self.model.model).name or self.model.model

    @property
    def given_tool_parser(self) -> str | None:
        extra = (self.infer_backend == "vllm" and self.backend.vllm_engine_kwargs) or {}
        return extra.get("tool_call_parser") or extra.get("tool-call-parser") or self.tool_call_parser

    def problems(self) -> Iterator[str]:
        yield from key_problems("--api_key", self.key)
        if not self.key and not is_loopback(self.host):
            yield (
                f"--host {self.host} would let anyone on the network replace the weights. "
                f"Set {API_KEY_VARIABLE} or --api_key, or keep the default of {DEFAULT_HOST}."
            )
        files = [self.ssl_keyfile, self.ssl_certfile]
        if any(files) and not all(file and Path(file).is_file() for file in files):
            yield "HTTPS needs both --ssl_keyfile and --ssl_certfile, as files that exist."
        if self.model.quant_method and not self.model.adapters:
            yield "A server does not take --quant_method. Give vLLM's own `quantization` in --vllm_engine_kwargs."
        if self.infer_backend == "lmdeploy":
            yield from self._lmdeploy_problems()

    def _lmdeploy_problems(self) -> Iterator[str]:
        if self.model.adapters:
            yield "LMDeploy serves whole models. Merge --adapters with `rlft export`, and give the result as --model."
        if self.model.torch_dtype == "float32":
            yield "LMDeploy has no --torch_dtype float32. Use bfloat16 or float16."
        if self.backend.vllm_tensor_parallel_size > 1:
            yield "An LMDeploy server uses one GPU, so drop --vllm_tensor_parallel_size. Start one server on each GPU."

    def notices(self) -> Iterator[str]:
        for name in self.backend.changed("lmdeploy_" if self.infer_backend == "vllm" else "vllm_"):
            yield f"--{name} has no effect with --infer_backend {self.infer_backend}."


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

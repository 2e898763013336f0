"""`vllm serve`, with rlft's routes and guard as its outermost middleware."""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any
from uuid import uuid4

import torch
from starlette.types import ASGIApp, Receive, Scope, Send

from rlft.arguments.checkpoint import serving_template
from rlft.arguments.deploy import DeployArguments
from rlft.arguments.model import ModelArguments
from rlft.errors import RunError, UserError
from rlft.model.loading import choose_dtype, load_config, load_model, load_tokenizer
from rlft.model.weights import breaks_tie, policy_weights
from rlft.rollout.engine import Completion, Request, Sampling
from rlft.rollout.server.protocol import Handle
from rlft.rollout.server.routes import Server, announce
from rlft.rollout.server.staging import Staging, layout_of
from rlft.rollout.vllm import settings


def serve(args: DeployArguments) -> None:
    settings.set_environment(one_machine=True)
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # it would bypass the middleware
    os.environ[settings.SERVER_PID] = str(os.getpid())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = str(choose_dtype(args.model, load_config(args.model), device)).removeprefix("torch.")
    options = settings.engine_options(
        args.backend,
        args.backend.vllm_max_lora_rank if args.backend.vllm_enable_lora else 0,
        revision=args.model.model_revision,
        trust_remote_code=args.model.trust_remote_code,
        dtype="auto" if device.type == "cuda" and not args.model.torch_dtype else dtype,
        served_model_name=args.name,
        chat_template=serving_template(load_tokenizer(args.model), args.template),
        disable_uvicorn_access_log=True,
    )
    options |= {
        "host": args.host,
        "port": args.port,
        "ssl_keyfile": args.ssl_keyfile,
        "ssl_certfile": args.ssl_certfile,
        "middleware": f"{__name__}.Middleware",
        "api_server_count": 1,  # one process decides whose turn it is
    }
    Middleware.args, Middleware.merged = args, _merged(args.model, dtype) if args.model.adapters else None

    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", args.model.model, *_flags(options)]
    try:
        main()
    except Exception as error:
        raise RunError(f"vLLM failed: {type(error).__name__}: {error}") from error


class Middleware:
    """vLLM builds this from its name, so its settings wait on the class. The key thus stays out of vLLM's log."""

    args: DeployArguments
    merged: Staging | None

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                self.server = await self._start(scope["app"].state.engine_client)
            except Exception:  # uvicorn would take an exception to mean that there is nothing to start
                return await send({"type": "lifespan.startup.failed", "message": traceback.format_exc()})
        await self.server(scope, receive, send)

    async def _start(self, engine: Any) -> Server:
        backend = VllmBackend(engine)
        if self.merged:
            await backend.attach(self.merged.handle)
            await backend.load()
            await engine.collective_rpc("rlft_detach")
            self.merged.close()
        announce(self.args)
        return Server(self.args, load_config(self.args.model), backend, self.app)


class VllmBackend:
    def __init__(self, engine: Any) -> None:
        self.engine, lora = engine, engine.vllm_config.lora_config
        self.max_length: int = engine.model_config.max_model_len
        self.max_lora_rank: int = lora.max_lora_rank if lora else 0

    async def ping(self) -> None:
        await self.engine.collective_rpc("rlft_ping")

    async def set_temperature(self, temperature: float) -> None:
        await self.engine.collective_rpc("rlft_set_temperature", args=(temperature,))

    async def attach(self, handle: Handle) -> None:
        await self.engine.collective_rpc("rlft_attach", args=(json.dumps(asdict(handle)),))

    async def load(self) -> None:
        await self.engine.collective_rpc("rlft_load_staged")
        if not await self.engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("The prefix cache could not be cleared.")

    async def complete(self, request: Request, sampling: Sampling, adapter: bool) -> Completion:
        results = self.engine.generate(
            settings.prompt(request),
            settings.sampling_params(request, sampling),
            uuid4().hex,
            lora_request=settings.adapter_request() if adapter else None,
        )
        return settings.completion([result async for result in results][-1])


def _merged(args: ModelArguments, dtype: Any) -> Staging:
    """The model with its adapter merged, staged like a trainer's update. It then samples at the base model's speed."""
    model = load_model(replace(args, torch_dtype=dtype), torch.device("cpu"))
    if breaks_tie(model):
        raise UserError("This adapter parts the embedding from the head. Serve the result of `rlft export` instead.")
    staging = Staging.create(layout_of(policy_weights(model, merge=False), adapter=False))
    for name, tensor in policy_weights(model):
        staging.write(name, tensor)
    return staging


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}"
            for item in value if isinstance(value, list) else [value]:
                yield json.dumps(item) if isinstance(item, dict) else str(item)

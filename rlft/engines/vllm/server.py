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

from rlft.arguments.deploy import DeployArguments
from rlft.arguments.model import ModelArguments
from rlft.console import notice
from rlft.engines.engine import Completion, Request
from rlft.engines.server.protocol import Handle
from rlft.engines.server.routes import Server
from rlft.engines.server.staging import Staging, table_of
from rlft.engines.server.tools import template_and_parser
from rlft.engines.server.wording import reworded
from rlft.engines.vllm import settings
from rlft.errors import RunError, UserError
from rlft.model.loading import choose_dtype, load_config, load_model, load_tokenizer, stop_token_ids, tokenizer_source
from rlft.model.quantised import stored_quantisation
from rlft.model.weights import breaks_tie, policy_weights


def serve(args: DeployArguments) -> None:
    settings.set_environment(one_machine=True)
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # it would bypass the middleware
    os.environ[settings.SERVER_PID] = str(os.getpid())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = load_config(args.model)
    if args.model.adapters and stored_quantisation(config):
        raise UserError("vLLM cannot merge an adapter into a model that is stored quantised. Serve its `rlft export`.")
    dtype = str(choose_dtype(args.model, config, device)).removeprefix("torch.")
    tokenizer = load_tokenizer(args.model)
    template, parser = template_and_parser(args, tokenizer)
    parser = parser and _usable_parser(args, parser, tokenizer)
    options = settings.engine_options(
        args.backend,
        args.backend.vllm_max_lora_rank if args.backend.vllm_enable_lora else 0,
        revision=args.model.model_revision,
        trust_remote_code=args.model.trust_remote_code,
        dtype="auto" if device.type == "cuda" and not args.model.torch_dtype else dtype,
        tokenizer=tokenizer_source(args.model),
        tokenizer_mode="hf",  # vLLM's own modes ignore the chat template
        served_model_name=args.name,
        chat_template=template,
        tool_call_parser=parser,
        enable_auto_tool_choice=bool(parser),
        reasoning_parser=args.vllm_reasoning_parser,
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
    Middleware.parses_tools, Middleware.stop_ids = bool(parser), stop_token_ids(args.model, tokenizer)

    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", args.model.model, *_flags(options)]
    try:
        main()
    except Exception as error:
        raise RunError(f"vLLM failed: {type(error).__name__}: {reworded(str(error), 'vllm')}") from error


def _usable_parser(args: DeployArguments, name: str, tokenizer: Any) -> str | None:
    """One that rlft chose must not keep a model from being served: it may be too new, or need tokens of its own."""
    from vllm.tool_parsers import ToolParserManager

    if not args.given_tool_parser:
        try:
            ToolParserManager.get_tool_parser(name)(tokenizer)
        except Exception as error:
            notice(f"Chats with tools need a --tool_call_parser. vLLM's {name} fails on this model: {error}")
            return None
    elif name not in (known := ToolParserManager.list_registered()) and not args.backend.vllm_engine_kwargs:
        raise UserError(f"vLLM has no --tool_call_parser {name}. It has: {', '.join(known)}.")  # a plugin may add more
    return name


class Middleware:
    """vLLM builds this from its name, so its settings wait on the class. The key thus stays out of vLLM's log."""

    args: DeployArguments
    merged: Staging | None
    parses_tools: bool
    stop_ids: tuple[int, ...]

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
        backend = ServedVllm(engine)
        engine.input_processor.generation_config_fields["eos_token_id"] = list(self.stop_ids)  # no option sets these
        if self.merged:
            await backend.attach(self.merged.handle)
            await backend.load()
            await engine.collective_rpc("rlft_detach")
            self.merged.close()
        return Server(self.args, load_config(self.args.model), backend, self.app, self.parses_tools)


class ServedVllm:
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

    async def complete(self, request: Request, adapter: bool) -> Completion:
        results = self.engine.generate(
            {"prompt_token_ids": list(request.prefix.token_ids)},
            settings.sampling_params(request),
            uuid4().hex,
            lora_request=settings.adapter_request() if adapter else None,
        )
        return settings.completion([result async for result in results][-1])


def _merged(args: ModelArguments, dtype: Any) -> Staging:
    """The model with its adapter merged, staged like a trainer's update. It then samples at the base model's speed."""
    model = load_model(replace(args, torch_dtype=dtype), torch.device("cpu"))
    if breaks_tie(model):
        raise UserError("This adapter parts the embedding from the head. Serve the result of `rlft export` instead.")
    staging = Staging.create(table_of(policy_weights(model, merge=False), adapter=False))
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

"""A server's routes: rlft's own for a trainer, and those of the engine's that only read."""

import asyncio
import json
import logging
import traceback
from collections.abc import AsyncIterator, Coroutine
from dataclasses import asdict
from http import HTTPStatus
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError
from starlette import requests
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from transformers import PreTrainedConfig

from rlft.arguments.deploy import DeployArguments
from rlft.arguments.engine import server_url
from rlft.data.sample import Prefix
from rlft.engines.engine import Completion, Request
from rlft.engines.server import protocol
from rlft.engines.server.checks import ServedModel
from rlft.engines.server.gate import Gate
from rlft.engines.server.guard import CLIENT_SECONDS, admit, replaying
from rlft.engines.server.protocol import FORGOTTEN, TAKEN, Commit, Generate, Handle, Info, TensorTable
from rlft.engines.server.staging import Staging
from rlft.engines.server.tools import offers_tools
from rlft.engines.server.wording import rewording

logger = logging.getLogger(__name__)

# The engines have more, some of which change weights or unpickle their input.
READING_ROUTES = {"/health", "/version", "/metrics", "/v1/models", "/tokenize", "/detokenize"}
SAMPLING_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses"}
HEARTBEAT_SECONDS = 1.0
NO_PARSER = "This server cannot read the model's tool calls. Start `rlft deploy` with --tool_call_parser."


class ServedEngine(Protocol):
    """What the routes need of vLLM or LMDeploy."""

    max_length: int
    max_lora_rank: int

    async def ping(self) -> None:
        """Return only if the engine is making progress."""

    async def set_temperature(self, temperature: float) -> None:
        """Divide all logits by this from now on."""

    async def attach(self, handle: Handle) -> None:
        """Map this staging memory in place of the last."""

    async def load(self) -> None:
        """Load what is staged, and clear the prefix cache."""

    async def complete(self, request: Request, adapter: bool) -> Completion: ...


class Server:
    """Wraps the engine's own app. One trainer holds it at a time: the one that asked for staging memory last."""

    def __init__(
        self, args: DeployArguments, config: PreTrainedConfig, backend: ServedEngine, app: ASGIApp, parses_tools: bool
    ) -> None:
        self.args, self.backend, self.engine_app, self.parses_tools = args, backend, app, parses_tools
        self.model = ServedModel(args.model, config)
        self.gate, self.updating = Gate(backend.set_temperature), asyncio.Lock()
        self.staging: Staging | None = None
        self.received = 0
        self.version: str | None = None  # of the weights in the engine, if they are a trainer's
        self.has_adapter = self.torn = False
        routes = [
            Route("/rlft/info", self.info),
            Route("/rlft/staging", self.stage, methods=["POST"]),
            Route("/rlft/staging/{token}", self.upload, methods=["PUT"]),
            Route("/rlft/commit", self.commit, methods=["POST"]),
            Route("/rlft/generate", self.generate, methods=["POST"]),
        ]
        self.own_app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal, ValueError: _refusal})
        url = server_url(args.host, args.port).replace("http", "https" if args.ssl_keyfile else "http", 1)
        logger.info("Serving %r at %s/v1, and to a trainer with --vllm_server_base_url %s", args.name, url, url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.engine_app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        try:
            body = await admit(scope, receive, self.args.key)
            if not self.parses_tools and scope["path"] in SAMPLING_ROUTES and offers_tools(body):
                raise HTTPException(HTTPStatus.BAD_REQUEST, NO_PARSER)
        except HTTPException as error:
            return await _refusal(scope, error)(scope, receive, send)
        except (requests.ClientDisconnect, TimeoutError):
            return None
        await self._dispatch(scope, replaying(body, receive), lambda part: asyncio.wait_for(send(part), CLIENT_SECONDS))

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in SAMPLING_ROUTES:
            async with self.gate.sampling(1.0):
                torn = HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "An update failed. Send it again, or restart.")
                app = _refusal(scope, torn) if self.torn else self.engine_app
                await app(scope, receive, rewording(send, self.args.infer_backend))
        elif scope["path"] in READING_ROUTES:
            await self.engine_app(scope, receive, rewording(send, self.args.infer_backend))
        else:
            await self.own_app(dict(scope), receive, send)  # an app writes itself into the scope

    async def info(self, request: requests.Request) -> Response:
        model = self.model.name, protocol.architecture(self.model.config)
        limits = self.backend.max_length, self.backend.max_lora_rank
        info = Info(protocol.PROTOCOL, self.args.infer_backend, *model, *limits)
        return JSONResponse(await _outcome(self.backend.ping()) or asdict(info))

    async def stage(self, request: requests.Request) -> Response:
        table = TypeAdapter(TensorTable).validate_json(await request.body())
        await asyncio.to_thread(self.model.check_table, table, self.backend.max_lora_rank)

        async def replace_staging() -> dict:
            async with self.updating:
                old, self.staging, self.received = self.staging, Staging.create(table), 0
                if old:
                    old.close()
                await self.backend.attach(self.staging.handle)
                return asdict(self.staging.handle)

        return self._answer(replace_staging())

    async def upload(self, request: requests.Request) -> Response:
        bucket, offset = await request.body(), request.query_params.get("offset")
        async with self.updating:
            staging = self._staging(request.path_params["token"])
            start = 0 if offset == "0" else self.received
            if offset != str(start) or start + len(bucket) > len(staging.memory):
                raise HTTPException(HTTPStatus.BAD_REQUEST, "Buckets must come in order, and fit the table.")
            self.received = start + len(bucket)
            staging.memory[start : self.received] = bucket
        return JSONResponse({})

    async def commit(self, request: requests.Request) -> Response:
        commit = TypeAdapter(Commit).validate_json(await request.body())
        self._whole_update(commit)

        async def load() -> dict:
            async with self.updating, self.gate.alone():
                adapter = self._whole_update(commit).handle.table.adapter
                # A failed adapter leaves the base as it was.
                self.version, self.torn = None, self.torn or not adapter
                await self.backend.load()
                self.version, self.torn, self.has_adapter = commit.version, self.torn and adapter, adapter
            return {}

        return self._answer(load())

    async def generate(self, request: requests.Request) -> Response:
        rollout = TypeAdapter(Generate).validate_json(await request.body())
        self.model.check_rollout(rollout, self.backend.max_length)

        async def sample() -> dict:
            async with self.gate.sampling(rollout.sampling.temperature or 1.0):
                if self.torn or rollout.version != self.version:
                    raise HTTPException(TAKEN if self.version else FORGOTTEN, "The server holds other weights.")
                groups = [(Prefix.of(group.prompt_ids), group.seeds) for group in rollout.groups]
                wanted = [Request(prefix, seed, rollout.sampling) for prefix, seeds in groups for seed in seeds]
                async with asyncio.TaskGroup() as tasks:
                    running = [tasks.create_task(self.backend.complete(each, self.has_adapter)) for each in wanted]
            return {"completions": [vars(task.result()) for task in running]}

        return self._answer(sample(), cancel_when_left=True)

    def _staging(self, token: str) -> Staging:
        if self.staging is None or self.staging.handle.token != token:
            raise HTTPException(TAKEN if self.staging else FORGOTTEN, "The server has no such staging memory.")
        return self.staging

    def _whole_update(self, commit: Commit) -> Staging:
        staging = self._staging(commit.token)
        if staging.version != commit.version or not commit.version.isalnum():
            raise HTTPException(HTTPStatus.BAD_REQUEST, "The update is incomplete.")
        return staging

    def _answer(self, work: Coroutine[Any, Any, dict], cancel_when_left: bool = False) -> Response:
        """Run the work apart from the connection, so that a client that stalls or dies cannot leave it half done."""
        task = asyncio.create_task(_outcome(work))

        async def lines() -> AsyncIterator[str]:
            try:
                while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
                    if dead := await _outcome(self.backend.ping()):
                        yield json.dumps(dead)
                        return
                    yield "\n"
                yield json.dumps(task.result())
            finally:
                if cancel_when_left:
                    task.cancel()

        return StreamingResponse(lines(), media_type="application/json")


async def _outcome(work: Coroutine[Any, Any, dict | None]) -> dict | None:
    try:
        return await work
    except HTTPException as error:
        return _failure(error.status_code, error.detail)
    except Exception as error:
        traceback.print_exc()
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        return _failure(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(cause).__name__}: {cause}")


def _refusal(request: object, error: Exception) -> Response:
    """An error that names no status is one in the request's own values."""
    status, problem = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return JSONResponse(_failure(status, problem), status)


def _failure(status: int, message: str) -> dict:
    return {"error": {"code": int(status), "message": message}}

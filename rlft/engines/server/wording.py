"""An engine's refusals, in terms of `rlft deploy`: its own would name flags that only its own launcher has."""

import json
import re
from contextlib import suppress
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlft.engines.server.guard import refusal, replaying

_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z0-9]+)+)")
_WHERE = {"vllm": "in --vllm_engine_kwargs", "lmdeploy": "which rlft deploy does not offer"}
_OWN_FLAGS = {"tool_call_parser": "--tool_call_parser", "reasoning_parser": "--vllm_reasoning_parser"}


def reworded(text: str, backend: str) -> str:
    def option(flag: re.Match) -> str:
        name = flag[1].replace("-", "_")
        return _OWN_FLAGS.get(name) or f"{name} ({_WHERE[backend]})"

    return _FLAG.sub(option, text)


class Reworded:
    """Wraps the engine's own app."""

    def __init__(self, app: ASGIApp, backend: str, parses_tools: bool) -> None:
        self.app, self.backend, self.parses_tools = app, backend, parses_tools

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if not self.parses_tools and scope["path"].startswith("/v1/"):
            request = Request(scope, receive)
            if _offers_tools(body := await request.body()):
                problem = "This server cannot read the model's tool calls. Start `rlft deploy` with --tool_call_parser."
                return await refusal(request, HTTPException(HTTPStatus.BAD_REQUEST, problem))(scope, receive, send)
            receive = replaying(body, receive)
        has_failed = False

        async def reword(message: Message) -> None:
            nonlocal has_failed
            if message["type"] == "http.response.start" and message["status"] >= HTTPStatus.BAD_REQUEST:
                has_failed = True
                message["headers"] = [header for header in message["headers"] if header[0] != b"content-length"]
            elif has_failed:
                message["body"] = reworded(message.get("body", b"").decode("latin-1"), self.backend).encode("latin-1")
            await send(message)

        await self.app(scope, receive, reword)


def _offers_tools(body: bytes) -> bool:
    with suppress(ValueError, AttributeError, RecursionError):  # the engine says what is wrong with it
        request = json.loads(body)
        return bool(request.get("tools")) and request.get("tool_choice") != "none"
    return False

"""The door of a server: every request passes here first, those for the engine's own routes too."""

import asyncio
import secrets
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from rlft.arguments.deploy import is_loopback
from rlft.engines.server.protocol import BODY_LIMIT

CLIENT_SECONDS = 120  # for the next part of a request to arrive, or of an answer to be taken


def replaying(body: bytes, receive: Receive) -> Receive:
    """Hand over a body that was already read, and after it the client's disconnection."""
    pending = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


async def admit(scope: Scope, receive: Receive, api_key: str | None) -> bytes:
    """Read the body of a request that may pass. Raises HTTPException for any other."""
    if (scope["method"], scope["path"]) == ("GET", "/health"):
        return b""
    request = Request(scope, lambda: asyncio.wait_for(receive(), CLIENT_SECONDS))
    if api_key:
        given = request.headers.get("authorization", "").encode("latin-1")
        if not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")
    # A page's POST and PUT carry an Origin. One that rebinds its own name to this machine carries a foreign Host.
    elif "origin" in request.headers or not is_loopback(_host(request)):
        raise HTTPException(
            HTTPStatus.FORBIDDEN, "Without --api_key this server answers only local programs, and no web pages."
        )
    return await _read(request)


def _host(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


async def _read(request: Request) -> bytes:
    too_large = HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request may hold {BODY_LIMIT >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > BODY_LIMIT:
        raise too_large
    parts, size = [], 0
    async for part in request.stream():
        parts.append(part)
        if (size := size + len(part)) > BODY_LIMIT:
            raise too_large
    return b"".join(parts)

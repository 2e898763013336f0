"""An engine's refusals, in terms of `rlft deploy`: its own would name flags that only its own launcher has."""

import re
from http import HTTPStatus

from starlette.types import Message, Send

_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z0-9]+)+)")
_WHERE = {"vllm": "in --vllm_engine_kwargs", "lmdeploy": "which rlft deploy does not offer"}
_OWN_FLAGS = {"tool_call_parser": "--tool_call_parser", "reasoning_parser": "--vllm_reasoning_parser"}


def reworded(text: str, backend: str) -> str:
    def option(flag: re.Match) -> str:
        name = flag[1].replace("-", "_")
        return _OWN_FLAGS.get(name) or f"{name} ({_WHERE[backend]})"

    return _FLAG.sub(option, text)


def rewording(send: Send, backend: str) -> Send:
    """Pass on one answer of the engine's own app, reworded if it is a refusal."""
    has_failed = False

    async def reword(message: Message) -> None:
        nonlocal has_failed
        if message["type"] == "http.response.start" and message["status"] >= HTTPStatus.BAD_REQUEST:
            has_failed = True
            message["headers"] = [header for header in message["headers"] if header[0] != b"content-length"]
        elif has_failed:
            message["body"] = reworded(message.get("body", b"").decode("latin-1"), backend).encode("latin-1")
        await send(message)

    return reword

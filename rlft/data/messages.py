"""Brings the turns of a conversation, as any API or dataset writes them, into the form that chat templates read."""

import json
from typing import Any

from rlft.data.cells import is_empty, parsed, without_nulls
from rlft.data.rows import BadRow

Message = dict[str, Any]

TEXT_ONLY = "rlft trains on text only for now"
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ORDER = ("system", "developer", "user", "assistant", "tool_call", "tool")
_ROLES = {
    **{role: role for role in _ORDER},
    **{"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "tool_call"},
    **dict.fromkeys(
        ("tool_response", "function_response", "observation", "observations", "function", "ipython"), "tool"
    ),
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_PARTS = ("text", "input_text", "output_text", None)


def read_messages(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        is_plain = type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str
        if is_plain and turn.get("role") in ("user", "assistant", "system"):  # most are, so this is for speed
            messages.append({"role": turn["role"], "content": turn["content"]})
            continue
        for message in _messages(turn):
            if message["role"] != "tool_call":
                messages.append(message)
            elif messages and messages[-1]["role"] == "assistant":  # the calls belong to the reply before them
                if is_trained(messages[-1]) != is_trained(message):
                    raise BadRow('a reply and its tool calls are one turn, so they need the same "loss"')
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message | {"role": "assistant"})
    return messages


def role_of(turn: Any) -> str | None:
    name = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(str(name).strip().lower().replace("-", "_"))


def is_trained(message: Message) -> bool:
    """ms-swift marks a turn that is only context with `loss`, and OpenAI with `weight`."""
    return all(message.get(key) != 0 for key in ("loss", "weight", "loss_scale"))


def reasoning_of(message: Message) -> str:
    return next((text_of(message[key]) for key in REASONING_KEYS if not is_empty(message.get(key))), "")


def _messages(turn: Any) -> list[Message]:
    """One turn as role/content, ShareGPT's from/value, or a pair of a question and its reply."""
    if isinstance(turn, dict):
        turn = without_nulls(turn)  # Arrow fills in the keys that other turns have
        if "role" in turn or "from" in turn:
            role, name = role_of(turn), turn.pop("role" if "role" in turn else "from")
            if role is None:
                raise BadRow(f"unknown role {name!r}. Use system, user, assistant or tool")
            content = turn.pop(next((key for key in _CONTENT_KEYS if key in turn), ""), None)
            return _spoken(role, content, turn)
        if turn and all(key in _ROLES for key in turn):
            keys = sorted(turn, key=lambda key: _ORDER.index(_ROLES[key]))
            return [message for key in keys for message in _spoken(_ROLES[key], turn[key], {})]
    elif isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": text_of(turn[0])}, {"role": "assistant", "content": text_of(turn[1])}]
    raise BadRow(f'a message must look like {{"role": "user", "content": "..."}}, not {turn!r:.80}')


def _spoken(role: str, content: Any, rest: Message) -> list[Message]:
    if isinstance(content, str) and not rest and role != "tool_call":
        return [{"role": role, "content": content}]
    if any(map(rest.get, MEDIA)):
        raise BadRow(f"a message has images, video or audio, and {TEXT_ONLY}")
    calls, results = _calls(rest.pop("tool_calls", None)) + _calls(rest.pop("function_call", None)), []
    if role == "tool_call":
        calls, content = calls + _calls(content), None
        if not calls:
            raise BadRow("a tool_call message is empty")
    elif role == "tool":
        content = _result_text(content)
    elif isinstance(content, list):  # Anthropic writes calls, results and reasoning as parts of a message
        calls += _calls(_parts(content, "tool_use"))
        for part in _parts(content, "tool_result"):
            result = {"role": "tool", "content": _result_text(part.get("content"))}
            results.append(result | without_nulls({"tool_call_id": part.get("tool_use_id")}))
        if thoughts := _parts(content, "thinking"):
            rest["reasoning_content"] = "".join(text_of(part.get("thinking") or part.get("text")) for part in thoughts)
        content = [part for part in content if not _parts([part], "tool_use", "tool_result", "thinking")]
    message = {"role": role, "content": text_of(content), **rest} | ({"tool_calls": calls} if calls else {})
    return results if results and not message["content"] else [*results, message]


def _parts(content: list[Any], *types: str) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") in types]


def _result_text(content: Any) -> str:
    """A tool may answer with data."""
    is_parts = isinstance(content, list) and _parts(content, "text", "image", "image_url")
    return _dumped(content) if isinstance(content, dict | list) and not is_parts else text_of(content)


def _calls(written: Any) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name": ..., "arguments": {...}}}."""
    calls = [] if is_empty(written) else parsed(written, "a tool call")
    return [_call(parsed(call, "a tool call")) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f'a tool call must look like {{"name": "...", "arguments": {{...}}}}, not {call!r:.80}')
    keys = ("arguments", "parameters", "input", "args")
    written: Any = next((function[key] for key in keys if not is_empty(function.get(key))), {})
    arguments = parsed(written, f"the call of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} must be an object, not {written!r:.80}")
    function = {"name": function["name"], "arguments": arguments}
    return without_nulls({"id": call.get("id"), "type": "function", "function": function})


def read_tools(tools: list[Any]) -> list[Any]:
    return [_schema(parsed(tool, "a tool")) for tool in tools]


def _schema(value: Any) -> Any:
    """A file that once was Parquet has every tool's keys in each tool. Only a default or a constant can be null."""
    if not isinstance(value, dict):
        return [_schema(item) for item in value] if isinstance(value, list) else value
    return {key: _schema(item) for key, item in value.items() if item is not None or key in ("default", "const")}


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if is_empty(content):
        return ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(map(_part_text, content))
    raise BadRow(f"expected text, found {content!r:.80}")


def _part_text(part: dict[str, Any]) -> str:
    if part.get("type") not in _TEXT_PARTS:
        raise BadRow(f"a message has a part of type {part['type']!r}, and {TEXT_ONLY}")
    for key in ("text", "value", "content"):
        if part.get(key) is not None:
            return text_of(part[key])
    raise BadRow(f'a part of a message must look like {{"type": "text", "text": "..."}}, not {part!r:.80}')


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = _call(call)["function"]
    return call | {"function": function | {"arguments": _dumped(function["arguments"])}}

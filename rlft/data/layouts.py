"""Finds the conversation and the gold answer in a row, whichever layout it has."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlft.data.files import Row

Message = dict[str, Any]

_CHAT = ("messages", "conversations", "conversation")
_QUERY = ("query", "prompt")
_QUERY_ALIASES = ("question", "problem", "instruction", "input")
_SYSTEM = ("system", "system_prompt")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
# In order of preference. verl keeps its gold answer in reward_model.ground_truth.
REFERENCE_COLUMNS = (
    *("solution", "reward_model", "answer", "ground_truth", "final_answer", "answer_key", "answers"),
    *("target", "targets", "response", "output", "completion", "label"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"},
    **{"tool_response": "tool", "observation": "tool", "function": "tool"},
}
_TEXT_ONLY = "rlft trains on text only for now"


class BadRow(ValueError):
    """A row gives no usable prompt. The caller adds where the row is."""


class Chat(NamedTuple):
    messages: list[Message]  # without the final reply
    reference: Any
    variables: dict[str, Any]  # the row's own template variables
    reply: Message | None = None


@dataclass(frozen=True)
class _Layout:
    """Which column plays which part."""

    prompt: str
    alpaca_input: str | None
    is_chat: bool
    system: str | None
    history: str | None
    tools: str | None
    variables: str | None
    media: tuple[str, ...]
    references: tuple[str, ...]


def has_prompt_column(names: Iterable[str]) -> bool:
    return any(name.strip().lower() in (*_CHAT, *_QUERY, *_QUERY_ALIASES) for name in names)


@functools.lru_cache(maxsize=256)
def _layout(columns: tuple[str, ...]) -> _Layout:
    by_name = {column.strip().lower(): column for column in sorted(columns)}  # sorted: lower case wins

    def present(*names: str) -> tuple[str, ...]:
        return tuple(by_name[name] for name in names if name in by_name)

    def first(*names: str) -> str | None:
        return next(iter(present(*names)), None)

    prompt, alpaca_input = first(*_CHAT, *_QUERY), None
    if prompt is None:
        candidates = present(*_QUERY_ALIASES)
        if candidates == present("instruction", "input") and len(candidates) == 2:
            prompt, alpaca_input = candidates
        elif len(candidates) == 1:
            prompt = candidates[0]
        else:
            problem = f"{' and '.join(candidates)} could each be the prompt" if candidates else "no column is a prompt"
            example = json.dumps({next(iter(candidates or columns), "task"): "query"}, ensure_ascii=False)
            raise BadRow(
                f"{problem}. The columns are {list(columns[:30])}. Name one messages, prompt or question, "
                f"or choose it like this: --columns '{example}'"
            )
    return _Layout(
        prompt=prompt,
        alpaca_input=alpaca_input,
        is_chat=prompt in present(*_CHAT),
        system=first(*_SYSTEM),
        history=first("history"),
        tools=first("tools"),
        variables=first("chat_template_kwargs"),
        media=present(*_MEDIA),
        references=present(*REFERENCE_COLUMNS),
    )


def is_conversational(row: Row) -> bool:
    """Whether the row wrote its prompt as messages, not as plain text."""
    if not has_prompt_column(row):
        return True
    layout = _layout(tuple(row))
    return layout.is_chat or isinstance(row[layout.prompt], list)


def read_chat(row: Row, default_system: str | None) -> Chat:
    layout = _layout(tuple(row))
    for column in layout.media:
        if row[column]:
            raise BadRow(f"column {column!r} holds images, video or audio, and {_TEXT_ONLY}")
    messages = _turns(row, layout)
    reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
        raise BadRow(f"the prompt in column {layout.prompt!r} is empty")
    system = (layout.system and row[layout.system]) or default_system
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system)})
    variables = {}
    if layout.variables and row[layout.variables]:
        variables = _without_nulls(structured(row, layout.variables, dict))
    if layout.tools and row[layout.tools]:
        variables["tools"] = structured(row, layout.tools, list)
    return Chat(messages, _reference(row, layout, reply["content"] if reply else None), variables, reply)


def _turns(row: Row, layout: _Layout) -> list[Message]:
    value = row[layout.prompt]
    if layout.is_chat or isinstance(value, list):
        return [message for turn in structured(row, layout.prompt, list) for message in _messages(turn)]
    query = _text(value)
    if layout.alpaca_input:
        query = "\n".join(filter(None, (query, _text(row[layout.alpaca_input]))))
    messages = []
    if layout.history and row[layout.history]:
        messages = [message for turn in structured(row, layout.history, list) for message in _messages(turn)]
    return [*messages, {"role": "user", "content": query}]


def _messages(turn: Any) -> list[Message]:
    """One turn as role/content, ShareGPT's from/value, or a pair of a question and its reply."""
    if isinstance(turn, dict):
        turn = _without_nulls(turn)  # Arrow fills in the keys that other turns have
        if "role" in turn or "from" in turn:
            name, content = (turn.pop("role"), "content") if "role" in turn else (turn.pop("from"), "value")
            role = _ROLES.get(str(name).strip().lower())
            if role is None:
                raise BadRow(f"unknown role {name!r}. Use system, user, assistant or tool")
            return [{"role": role, "content": _text(turn.pop(content, None)), **turn}]
        if turn and all(key in _ROLES for key in turn):
            order = ("system", "developer", "user", "assistant", "tool")
            pairs = sorted(((_ROLES[key], text) for key, text in turn.items()), key=lambda p: order.index(p[0]))
            return [{"role": role, "content": _text(text)} for role, text in pairs]
    elif isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": _text(turn[0])}, {"role": "assistant", "content": _text(turn[1])}]
    raise BadRow(f'a message must look like {{"role": "user", "content": "..."}}, not {turn!r:.80}')


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if isinstance(content, int | float) and not isinstance(content, bool) and content == content:
        return str(content)
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        for part in content:
            if part["type"] != "text":
                raise BadRow(f"a message has a part of type {part['type']!r}, and {_TEXT_ONLY}")
        return "".join(_text(part.get("text")) for part in content)
    raise BadRow(f"expected text, found {content!r:.80}")


def structured(row: Row, column: str, kind: type) -> Any:
    """A list or mapping, which a CSV cell holds as JSON text."""
    value = row[column]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"column {column!r} holds text that is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise BadRow(f"column {column!r} must hold a {kind.__name__}, not {value!r:.80}")
    return value


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _reference(row: Row, layout: _Layout, reply: str | None) -> Any:
    for column in layout.references:
        value = row[column]
        if isinstance(value, dict):
            value = value.get("ground_truth")
        elif isinstance(value, list) and value and isinstance(value[-1], dict):  # TRL's conversational completion
            value = value[-1].get("content")
        if value is not None and value != [] and str(value).strip():
            return value
    return reply or None

"""Finds the conversation and the gold answer in a row, whichever layout it has."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlft.arguments.values import TRUTH
from rlft.data.cells import holds_messages, is_empty, leaves, structured, without_nulls
from rlft.data.composing import COMPOSED, format_for, part_columns, require_parts
from rlft.data.messages import MEDIA, TEXT_ONLY, Message, read_messages, read_tools, text_of
from rlft.data.rows import BadRow, Row

__all__ = ["REFERENCE_COLUMNS", "BadRow", "Chat", "Message", "read_chat", "structured"]

_CHAT = ("messages", "conversations", "conversation")
_QUERY = ("query", "prompt")
_QUERY_ALIASES = ("question", "problem", "instruction", "input")
_PROMPTS = (COMPOSED, *_CHAT, *_QUERY, *_QUERY_ALIASES)
_SYSTEM = ("system", "system_prompt")
_REPLIES = ("response", "output", "completion")
# In order of preference. verl keeps its gold answer in reward_model.ground_truth.
REFERENCE_COLUMNS = (
    *("solution", "reward_model", "answer", "ground_truth", "final_answer", "answer_key", "answers"),
    *("target", "targets", *_REPLIES, "label"),
)
_LIST_OF_TEXTS = re.compile(r"""\[(?!.*['"]\s+['"])['"].*['"]\]""", re.S)  # NumPy's, without commas, cannot be parsed
_MEDIA_COLUMN = re.compile(r"(image|img|video|audio)s?[ _]?(path|file|file_?name|url|bytes|base64|\d)s?|imgs?")
_MEDIA_HINT = re.compile(r"(?<![a-z])(image|img|video|audio|picture|photo)", re.I)
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|avi|webm|wav|mp3|flac)$", re.I)
_MEDIA_TAG = re.compile(r"<\|?(image|video|audio)([ _]?\d+|_pad)?\|?>")


class Chat(NamedTuple):
    messages: list[Message]  # without the final reply
    reference: Any
    variables: dict[str, Any]  # the row's own template variables
    reply: Message | None = None


@dataclass(frozen=True, slots=True)
class _Columns:
    """Which column plays which part."""

    prompt: str
    alpaca_input: str | None
    parts: tuple[str, ...]  # columns that the prompt would lack
    is_chat: bool
    system: str | None
    history: str | None
    tools: str | None
    variables: str | None
    media: tuple[str, ...]
    references: tuple[str, ...]
    label: str | None


def has_prompt_column(names: Iterable[str]) -> bool:
    return any(name.strip().lower() in _PROMPTS for name in names)


@functools.lru_cache(maxsize=256)
def _layout(columns: tuple[str, ...]) -> _Columns:
    by_name = {column.strip().lower(): column for column in sorted(columns)}  # sorted: lower case wins

    def present(*names: str) -> tuple[str, ...]:
        return tuple(by_name[name] for name in names if name in by_name)

    def first(*names: str) -> str | None:
        return next(iter(present(*names)), None)

    verl = _QUERY if "reward_model" in by_name else ()  # its other columns are leftovers of the source
    own = present(COMPOSED, *verl, *_CHAT, *_QUERY)[:1] or present(*_QUERY_ALIASES)
    if len(own) != 1 and not (len(own) == 2 and own == present("instruction", "input")):
        problem = f"{' and '.join(own)} could each be the prompt" if own else "no column is a prompt"
        example = json.dumps({next(iter(own or columns), "task"): "query"}, ensure_ascii=False)
        raise BadRow(
            f"{problem}. The columns are {list(columns[:30])}. Name one messages, prompt or question, "
            f"or choose it like this: --columns '{example}'" + f", or join them: {format_for(own)}" * bool(own)
        )
    return _Columns(
        prompt=own[0],
        alpaca_input=own[-1] if len(own) == 2 else None,
        parts=() if own[0] == COMPOSED else tuple(column for column in part_columns(columns) if column not in own),
        is_chat=own[0] in present(*_CHAT),
        system=first(*_SYSTEM),
        history=first("history"),
        tools=first("tools"),
        variables=first("chat_template_kwargs"),
        media=present(*MEDIA, *filter(_MEDIA_COLUMN.fullmatch, by_name)),
        references=present(*REFERENCE_COLUMNS[:-1]),
        label=first("label"),
    )


def unread_columns(columns: Iterable[str], replies: tuple[str, ...] = ()) -> list[str]:
    """Those that give neither the prompt nor the gold answer. A job that trains `replies` reads the first instead."""
    names = tuple(columns)
    try:
        layout = _layout(names)
    except BadRow:  # files of several layouts, or pairs of whole conversations
        read: set[str | None] = {name for name in names if name.strip().lower() in (*_PROMPTS, *REFERENCE_COLUMNS)}
    else:
        given = [name for reply in replies for name in names if name.strip().lower() == reply]
        if layout.is_chat:  # whose last message comes before any column with another name
            given = [name for name in given if name.strip().lower() in ("response", "completion")]
        answer = given[:1] if replies else layout.references[:1]
        read = {layout.prompt, layout.alpaca_input, *answer, None if layout.is_chat else layout.history}
    stages = ("chosen", "rejected", "rejected_response", "rejected_messages", "label", "margin", "reasoning_content")
    known = (*_SYSTEM, *stages, "tools", "chat_template_kwargs", "teacher_prompt", "env_config")
    return [name for name in names if name not in read and name.strip().lower() not in known]


def is_conversational(row: Row) -> bool:
    """Whether the row wrote its prompt as messages, not as plain text."""
    if not has_prompt_column(row):
        return True
    layout = _layout(tuple(row))
    return layout.is_chat or holds_messages(row[layout.prompt])


def with_messages(row: Row, turns: list[Any]) -> Row:
    """The row with this conversation in place of its own."""
    return {name: value for name, value in row.items() if name.strip().lower() not in _PROMPTS} | {"messages": turns}


def read_chat(row: Row, default_system: str | None) -> Chat:
    layout = _layout(tuple(row))
    for column in layout.media:
        if not is_empty(row[column]) and row[column] not in ("[]", False):
            raise BadRow(f"column {column!r} holds images, video or audio, and {TEXT_ONLY}")
    own_system = text_of(row[layout.system]) if layout.system else ""
    messages = _turns(row, layout, own_system)
    for message in messages:
        if "<" in message["content"] and message["role"] == "user":
            _refuse_media_tags(message["content"], row)
    reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
        raise BadRow(f"the prompt in column {layout.prompt!r} is empty")
    if (system := own_system or default_system) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    variables = {}
    if layout.variables and not is_empty(row[layout.variables]):
        variables = without_nulls(structured(row, layout.variables, dict))
    if layout.tools and not is_empty(row[layout.tools]) and (tools := structured(row, layout.tools, list)):
        variables["tools"] = read_tools(tools)
    return Chat(messages, _reference(row, layout, reply["content"] if reply else None), variables, reply)


def _turns(row: Row, layout: _Columns, system: str) -> list[Message]:
    value = row[layout.prompt]
    if layout.is_chat or holds_messages(value):
        return read_messages(structured(row, layout.prompt, list))
    query = value if isinstance(value, str) else text_of(value)
    if layout.alpaca_input:
        query = "\n".join(filter(None, (query, text_of(row[layout.alpaca_input]))))
    if layout.parts:
        require_parts(row, tuple(filter(None, (layout.prompt, layout.alpaca_input))), layout.parts, system + query)
    if layout.history and not is_empty(row[layout.history]):
        return [*read_messages(structured(row, layout.history, list)), {"role": "user", "content": query}]
    return [{"role": "user", "content": query}]


def _refuse_media_tags(text: str, row: Row) -> None:
    """Only within a sentence, in a row that names no picture, is such a tag text: SVG and HTML have them too."""
    if not _MEDIA_TAG.search(text):
        return
    names_media = any(_MEDIA_HINT.search(name) and not is_empty(value) for name, value in row.items())
    has_file = any(isinstance(leaf, bytes) or _MEDIA_FILE.search(str(leaf)[-6:]) for leaf in leaves(row))
    for tag in _MEDIA_TAG.finditer(text):
        start, end = tag.span()
        in_sentence = text[start - 1 : start] in (" ", "`") and text[end : end + 1].strip("\n")
        if not in_sentence or names_media or has_file or tag[0] != f"<{tag[1]}>":
            raise BadRow(f"the prompt has the tag {tag[0]}, which stands for an image, video or audio, and {TEXT_ONLY}")


def _reference(row: Row, layout: _Columns, reply: str | None) -> Any:
    label = _gold(row, layout.label) if layout.label else None
    # Beside a reply, a true or false label is KTO's. It says whether that reply is a good one.
    verdict = None if label is None else TRUTH.get(str(label).strip().lower().removesuffix(".0"))
    for column in layout.references:
        is_text = isinstance(value := row[column], str) and "{" not in value and "[" not in value
        if value.strip() if is_text else not is_empty(value := _gold(row, column)):
            return None if verdict is False and column.strip().lower() in _REPLIES else value
    if reply and verdict is not None:
        return reply if verdict else None
    return reply or None if is_empty(label) else label


def _gold(row: Row, column: str) -> Any:
    value = row[column]
    if isinstance(value, str):
        if holds_messages(value):
            value = structured(row, column, list)
        elif value.startswith("{") and column.strip().lower() == "reward_model":
            value = structured(row, column, dict)
        elif _LIST_OF_TEXTS.fullmatch(value) and column.strip().lower() in ("answers", "targets"):
            value = structured(row, column, list)
    if isinstance(value, dict):
        return value.get("ground_truth", value.get("text"))  # as verl and SQuAD write it
    if isinstance(value, list) and value and isinstance(value[-1], dict):  # TRL's conversational completion
        return value[-1].get("content")
    return value

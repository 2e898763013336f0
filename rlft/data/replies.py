"""Finds the written replies in a row: one to imitate, a chosen and a rejected one, or one with a label."""

import json
import re
from typing import Any

from rlft.arguments.values import convert
from rlft.data.cells import holds_messages, is_empty, structured
from rlft.data.layouts import Chat, has_prompt_column, read_chat, with_messages
from rlft.data.messages import reasoning_of, role_of
from rlft.data.rows import BadRow, Row

_REPLY = ("chosen", "response", "completion")  # in order of preference
_REPLY_ALIASES = ("answer", "answers", "solution", "output", "target", "targets", "text", "content")
REPLY_COLUMNS = (*_REPLY, *_REPLY_ALIASES)
_REJECTED = ("rejected_messages", "rejected_response", "rejected")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # in Anthropic's transcripts


def read_reply(row: Row, system: str | None) -> Chat:
    """The row's conversation, which has a `reply`."""
    chat = _replied(row, system)
    assert chat.reply
    if (columns := filled_columns(row, "reasoning_content")) and not reasoning_of(chat.reply):
        chat.reply["reasoning_content"] = row[columns[0]]
    return chat


def _replied(row: Row, system: str | None) -> Chat:
    columns = filled_columns(row, *_REPLY)[:1]
    if not columns and (chat := read_chat(row, system)).reply:
        return _with_text(chat, "the last message")
    columns = columns or filled_columns(row, *_REPLY_ALIASES)
    if len(columns) != 1:
        problem = f"{' and '.join(columns)} could each be the reply" if columns else "there is no reply"
        example = json.dumps({next(iter(columns), "text_to_learn"): "response"}, ensure_ascii=False)
        raise BadRow(
            f"{problem}. The columns are {list(row)[:30]}. End the messages with the assistant's, "
            f"name a column response, or choose it like this: --columns '{example}'"
        )
    chat = _answered(row, columns[0], system)
    own = read_chat(row, system).reply if has_prompt_column(row) and not filled_columns(row, "chosen") else None
    if own and chat.reply and own["content"].strip() not in chat.reply["content"]:
        raise BadRow(f"the last message and column {columns[0]!r} are two replies. Remove or rename one")
    return chat


def read_pair(row: Row, system: str | None) -> tuple[Chat, Chat]:
    """The conversation with its chosen reply, and with its rejected one."""
    if not (rejected := filled_columns(row, *_REJECTED)):
        raise BadRow(f"there is no rejected reply. Give one in {', '.join(_REJECTED[:-1])} or {_REJECTED[-1]}")
    return _replied(row, system), _answered(row, rejected[0], system)


def read_scalar(row: Row, name: str, kind: type, default: Any = None) -> Any:
    """A boolean or a number, which a CSV cell holds as text."""
    values = [row[column] for column in filled_columns(row, name)] or [default]
    try:
        return convert(values[0], kind)
    except ValueError:
        wanted = "true or false" if kind is bool else "a number"
        found = "is missing" if values[0] is None else f"is {values[0]!r:.80}"
        raise BadRow(f"column {name!r} must hold {wanted}, and {found}") from None


def filled_columns(row: Row, *names: str) -> list[str]:
    """Those of `names` that hold something, as the row spells them."""
    filled = {column.strip().lower(): column for column in sorted(row) if not is_empty(row[column])}
    return [filled[name] for name in names if name in filled]


def _answered(row: Row, column: str, system: str | None) -> Chat:
    """The column holds a reply to the row's prompt, as text or messages, or else a whole conversation."""
    turns = row[column]
    if column.strip().lower() == "rejected_messages" or holds_messages(turns):
        turns = structured(row, column, list)
    elif column.strip().lower() in ("chosen", "rejected") and isinstance(turns, str) and _is_transcript(turns):
        pieces = _SPEAKER.split(turns)
        turns = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    else:
        turns = [turns if isinstance(turns, dict) else {"role": "assistant", "content": turns}]
    if not (turns and isinstance(turns[0], dict)):
        raise BadRow(f"column {column!r} must hold one reply, as text or messages, not {turns!r:.80}")
    if role_of(turns[0]) in ("assistant", "tool_call"):
        if not has_prompt_column(row):
            raise BadRow(f"column {column!r} answers no prompt. Add a column prompt, or write it as messages")
        turns = read_chat(row, system).messages + turns
    return _with_text(read_chat(with_messages(row, turns), system), f"column {column!r}")


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _with_text(chat: Chat, where: str) -> Chat:
    if chat.reply is None:
        raise BadRow(f"{where} does not end with the assistant's message")
    if not (chat.reply["content"].strip() or chat.reply.get("tool_calls")):
        raise BadRow(f"the reply in {where} is empty")
    return chat

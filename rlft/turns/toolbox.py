"""Answers a reply's tool calls. What the model wrote is only ever parsed, and passed to a declared function as data."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlft.arguments.data import DataArguments
from rlft.arguments.turns import TurnArguments
from rlft.data.layouts import BadRow, Message
from rlft.errors import RunError, UserError
from rlft.plugins import find_named, load_plugins
from rlft.runtime.event_loop import EventLoop
from rlft.runtime.workers import Failed, NotStarted, Stuck, WorkerPool, in_parallel
from rlft.turns.conversation import Conversation
from rlft.turns.seams import Seams

# Tools by the names that --tools uses. Plugins add theirs.
tools: dict[str, Callable] = {}

MAX_CALLS = 32  # in one reply
_MALFORMED = {"name": "", "arguments": {}}


def find_tools(entries: Sequence[str | Callable]) -> dict[str, Callable]:
    """By the names that the model sees."""
    found: dict[str, Callable] = {}
    for entry in entries:
        function = find_named(entry, tools, "tool")
        name = entry if isinstance(entry, str) and entry in tools else getattr(function, "__name__", repr(function))
        if found.setdefault(name, function) is not function:
            raise UserError(f"--tools has two functions named {name}. Rename one.")
    return found


def with_tools(data: DataArguments, entries: Sequence[str | Callable]) -> DataArguments:
    """The options with which the chat template describes these tools in every prompt."""
    if not entries:
        return data
    from transformers.utils import get_json_schema  # which a tool's process does without

    schemas = []
    for name, function in find_tools(entries).items():
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:
            raise UserError(
                f"Cannot describe the tool {name} to the model: {error}. "
                "It needs type hints, and a docstring that lists its parameters under `Args:`."
            ) from None
        schemas[-1]["function"]["name"] = name
    return replace(data, chat_template_kwargs=(data.chat_template_kwargs or {}) | {"tools": schemas})


class Toolbox:
    def __init__(self, args: TurnArguments, plugins: Sequence[str], seams: Seams) -> None:
        self._functions, self._schemas = find_tools(args.tools), seams.template.variables["tools"]
        self._seconds, self._seams = args.tool_timeout, seams
        self._check_template()
        named = [entry for entry in args.tools if isinstance(entry, str) and args.tool_workers]
        self._isolated = {name for name, tool in find_tools(named).items() if not inspect.iscoroutinefunction(tool)}
        self._pool = WorkerPool(args.tool_workers, _load, named, plugins)
        try:
            for worker in self._pool.at_least(bool(self._isolated)):
                worker.wait_until_ready()
        except NotStarted as failure:
            raise UserError(f"The tools' process cannot start: it {failure.problem}.") from None
        self._loop = EventLoop()

    def start(self, conversation: Conversation) -> None:
        conversation.infos |= {"tool_calls": 0, "tool_failures": 0}

    def respond(self, conversation: Conversation, is_last: bool) -> bool:
        if conversation.completion.finish_reason == "length":
            return False
        reply, calls = self._parse(conversation)
        if calls:
            conversation.messages[-1] = reply
        if not calls or is_last:
            return False
        texts, failures = zip(*in_parallel(self._answer, calls, range(len(calls))), strict=True)
        conversation.infos["tool_calls"] += len(calls)
        conversation.infos["tool_failures"] += sum(failures)
        conversation.add_messages(list(map(_message, calls, texts)))
        return True

    def end(self, conversation: Conversation) -> None:
        calls, failures = conversation.infos["tool_calls"], conversation.infos["tool_failures"]
        conversation.metrics |= {"tools/call_frequency": calls, "tools/failure_frequency": failures}

    def close(self) -> None:
        self._loop.close()
        self._pool.close()

    def _parse(self, conversation: Conversation) -> tuple[Message, list[dict]]:
        """A reply that the parser refuses is a call without a name, so that the model hears of its mistake."""
        reply, calls = conversation.reply_parser(self._schemas)() or ({"content": conversation.text}, [_MALFORMED])
        calls = [call | {"name": _plain_name(call["name"])} for call in calls[: MAX_CALLS + 1]]
        written = [{"type": "function", "function": call} for call in calls]
        return reply | {"role": "assistant", "content": reply.get("content") or "", "tool_calls": written}, calls

    def _answer(self, call: dict, place: int) -> tuple[str, bool]:
        """What the model reads, and whether the call failed."""
        name, arguments = call["name"], call["arguments"]
        if not name or not isinstance(arguments, dict):
            return "Error: the tool call is malformed.", True
        if name not in self._functions:
            return f"Error: there is no such tool. The tools are: {', '.join(self._functions)}.", True
        if place >= MAX_CALLS:
            return f"Error: only the first {MAX_CALLS} calls of a reply are run.", True
        try:
            if name in self._isolated:
                return self._pool.call((name, arguments), self._seconds)
            return _result(self._loop.call(partial(self._functions[name], **arguments), self._seconds))
        except NotStarted as failure:  # no fault of the model's
            raise RunError(f"The tools' process cannot start: it {failure.problem}.") from None
        except Stuck:
            return f"Error: {name} timed out after {self._seconds:g} s.", True
        except Failed as failure:
            return f"Error: {name} {failure.problem}.", True
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            return _failure(error)

    def _check_template(self) -> None:
        name = next(iter(self._functions))
        reply = {"tool_calls": [{"function": {"name": name}}]}
        try:
            seam = self._seams.between(reply, False, [{"role": "tool", "name": name, "content": "1729"}], {})
            if "1729" not in self._seams.decode(seam):
                raise BadRow("the model's chat template leaves tool results out")
        except BadRow as error:
            raise UserError(
                f"--tools cannot be used: {error}. Choose a model that was made to call tools, such as Qwen3, "
                "or read the calls yourself in a --multi_turn_scheduler."
            ) from None
        if not self._seams.reads_calls:
            raise UserError(
                "--tools cannot parse this model's calls: its tokenizer has no response_template, and TRL does "
                "not know its chat template. Add one to tokenizer_config.json, or use a --multi_turn_scheduler."
            )


def _load(entries: Sequence[str], plugins: Sequence[str]) -> Callable:
    """The worker's side of the pool."""
    load_plugins(plugins)
    functions = find_tools(entries)

    def call(payload: tuple[str, dict]) -> tuple[str, bool]:
        try:
            return _result(functions[payload[0]](**payload[1]))
        except (Exception, SystemExit) as error:
            return _failure(error)

    return call


def _plain_name(name: str) -> str:
    """Some templates repeat a call's name beside its result, where it must not act as markup."""
    return re.sub(r"[^\w./-]", "_", name[:256])


def _result(value: Any) -> tuple[str, bool]:
    is_json = isinstance(value, dict | list | tuple)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value), False


def _failure(error: BaseException) -> tuple[str, bool]:
    return f"Error: {type(error).__name__}: {error}", True


def _message(call: dict, text: str) -> Message:
    """JSON lets a model write half of a surrogate pair, which a tool may echo and no tokenizer takes."""
    return {"role": "tool", "name": call["name"], "content": text.encode(errors="replace").decode()}

"""ms-swift's MultiTurnScheduler, and the adapter that lets one answer the model."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlft.arguments.turns import TurnArguments
from rlft.data.layouts import Message
from rlft.errors import UserError
from rlft.plugins import describe, find_named, swift_stand_in
from rlft.rewards.shown import opening
from rlft.runtime.event_loop import EventLoop
from rlft.runtime.workers import Failed, Stuck
from rlft.turns.conversation import Conversation
from rlft.turns.protocol import FIXED_FIELDS, RolloutInferRequest, choice_of, request_of

# Schedulers by the names that --multi_turn_scheduler uses. Plugins add theirs.
multi_turns: dict[str, Any] = {}

_SWIFT_ONLY = ("math_tip_trick", "math_tip_trick_multi_turn", "thinking_tips_scheduler", "openenv_scheduler")


class MultiTurnScheduler:
    """One instance serves all episodes at once. Any method may be a coroutine; the others run on threads."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *args: Any, **kwargs: Any) -> None:
        self.infer_engine, self.max_turns = infer_engine, max_turns
        self._tokenizer = kwargs.get("tokenizer") or getattr(infer_engine, "tokenizer", None)
        self._template = kwargs.get("template")

    def __getattr__(self, name: str) -> Any:
        if name == "tokenizer":  # not a property, since subclasses assign it
            return self._tokenizer
        raise AttributeError(f"{type(self).__name__} has no {name!r} in rlft")

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """May replace the messages of each request."""

    async def on_turn_end(self, infer_request: Any, response_choice: Any, current_turn: int) -> dict[str, Any]:
        """Follows every reply. May return `rollout_infos`, and `done` to overrule `check_finished`."""
        return {}

    def check_finished(self, infer_request: Any, response_choice: Any, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or current_turn >= (self.max_turns or float("inf"))

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> dict[str, Any]:
        """Add to the request's messages, and return it as `infer_request`."""
        raise NotImplementedError("a scheduler needs a `step` method")

    async def on_trajectory_end(self, infer_request: Any) -> None:
        """Release what the episode held, however it ended. ms-swift has no such hook."""

    def prepare_response_continuation(self, response_choice: Any) -> tuple[list[int], list[int], list[float]]:
        """The reply's ids, loss mask and log-probs, for a `step` that adds to them."""
        token_ids = list(response_choice.token_ids)
        return token_ids, [1] * len(token_ids), self._extract_logprobs_from_choice(response_choice)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Any) -> list[float]:
        return [entry["logprob"] for entry in response_choice.logprobs["content"]]


class _View:
    """What a scheduler sees of a conversation. There a reply begins with the markup that the template wrote for it."""

    def __init__(self, request: RolloutInferRequest) -> None:
        self.request, self.first, self.opening = request, deepcopy(request), ""
        self.replies: set[int] = set()  # the places of the model's messages

    def show(self, messages: list[Message]) -> bool:
        """Returns whether the last message is a new reply, and not an earlier one that went on."""
        is_new = len(messages) - 1 not in self.replies
        self.replies.add(len(messages) - 1)
        self.request.messages = self._edited(messages, lambda text: self.opening + text)
        return is_new

    def messages(self) -> list[Message]:
        for name in FIXED_FIELDS:
            if (value := getattr(self.request, name, None)) and value != getattr(self.first, name):
                raise Failed(f"changed the request's {name}. Only its messages can change")
        return self._edited(_texts(self.request.messages), lambda text: text.removeprefix(self.opening))

    def _edited(self, messages: list[Message], edit: Callable[[str], str]) -> list[Message]:
        return [m | ({"content": edit(m["content"])} if i in self.replies else {}) for i, m in enumerate(messages)]


class Scheduled:
    """Shows a conversation to a scheduler in ms-swift's terms, and applies what the scheduler changes."""

    def __init__(self, args: TurnArguments, tokenizer: Any) -> None:
        assert args.multi_turn_scheduler
        self._scheduler, self._seconds = _build(args.multi_turn_scheduler, args, tokenizer), args.scheduler_timeout
        self._loop = EventLoop()

    def start(self, conversation: Conversation) -> None:
        view = conversation.state = _View(request_of(conversation))
        self._call("on_trajectory_start", [view.request])
        conversation.begin(view.messages())
        view.opening = opening(conversation.seams.tokenizer, conversation.token_ids)

    def respond(self, conversation: Conversation, is_last: bool) -> bool:
        view: _View = conversation.state
        is_new = view.show(conversation.messages)
        arguments = view.request, choice_of(conversation, view.opening * is_new), conversation.turn
        result = self._outcome("on_turn_end", conversation, *arguments)
        finished = self._call("check_finished", *arguments)
        goes_on = not (result.get("done", finished) or is_last)
        if goes_on:
            result |= self._outcome("step", conversation, *arguments)
            view.request = result.get("infer_request", view.request)
        if is_new:
            conversation.scheduled_ids.append(conversation.seams.encode(view.opening))
        conversation.scheduled_ids[-1] += _reply_ids(conversation, result)
        _apply(conversation, view.messages(), result, goes_on)
        return goes_on

    def end(self, conversation: Conversation) -> None:
        self._call("on_trajectory_end", conversation.state.request)

    def close(self) -> None:
        self._loop.close()

    def _outcome(self, hook: str, conversation: Conversation, *arguments: Any) -> dict[str, Any]:
        result = self._call(hook, *arguments)
        if not isinstance(result, dict | None):
            raise Failed(f"returned a {type(result).__name__} from {hook}, not a dict such as {{'infer_request': ...}}")
        conversation.infos |= (result or {}).get("rollout_infos") or {}
        return dict(result or {})

    def _call(self, hook: str, *arguments: Any) -> Any:
        try:
            return self._loop.call(partial(getattr(self._scheduler, hook), *arguments), self._seconds)
        except Stuck:
            raise Failed(f"did not finish {hook} within --scheduler_timeout {self._seconds:g}") from None


def _build(name: str, args: TurnArguments, tokenizer: Any) -> MultiTurnScheduler:
    if name in _SWIFT_ONLY and name not in multi_turns:
        raise UserError(f"rlft lacks ms-swift's scheduler {name}. Write it as a plugin, or use gym_scheduler.")
    kind = find_named(name, multi_turns, "scheduler")
    for method in ("run", "async_infer"):
        if hasattr(kind, method):
            raise UserError(f"The scheduler {name} defines `{method}`, but rlft runs the turns itself. Use `step`.")
    holder = SimpleNamespace(tokenizer=tokenizer)  # schedulers reach the tokenizer through ms-swift's engine
    engine = SimpleNamespace(tokenizer=tokenizer, template=holder, default_template=holder)
    offered = {"infer_engine": engine, "max_turns": args.max_turns, "tokenizer": tokenizer, "template": holder}
    offered |= {"gym_env": args.gym_env} if args.gym_env else {}
    parameters = inspect.signature(kind).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        with swift_stand_in():
            scheduler = kind(**{key: value for key, value in offered.items() if takes_all or key in parameters})
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"The scheduler {name} cannot start: {describe(error)}") from error
    if not isinstance(scheduler, MultiTurnScheduler):
        raise UserError(f"The scheduler {name} is not a subclass of MultiTurnScheduler.")
    return scheduler


def _texts(messages: list[Message]) -> list[Message]:
    if not messages or not all(isinstance(message["content"], str | None) for message in messages):
        raise Failed("left no messages, or one whose content is not text")
    return [message | {"content": message["content"] or ""} for message in messages]


def _reply_ids(conversation: Conversation, result: dict[str, Any]) -> list[int]:
    given = result.get("response_token_ids")
    return list(conversation.completion.token_ids if given is None else given)


def _apply(conversation: Conversation, messages: list[Message], result: dict[str, Any], goes_on: bool) -> None:
    count = len(conversation.messages)
    if len(messages) < count or messages[: count - 1] != conversation.messages[:-1]:
        raise Failed("changed earlier messages. An episode is trained as one sequence, so it can only grow")
    before, reply, new = conversation.messages[-1]["content"], messages[count - 1], messages[count:]
    token_ids, loss_mask = result.get("response_token_ids"), result.get("response_loss_mask")
    # As in ms-swift, the ids decide what the model reads. Without them, only text added to the reply is encoded.
    added = reply["content"][len(before) :] if token_ids is None and reply["content"].startswith(before) else ""
    if token_ids is not None or loss_mask is not None:
        token_ids = _reply_ids(conversation, result)
        conversation.edit_reply(token_ids, [True] * len(token_ids) if loss_mask is None else list(map(bool, loss_mask)))
    conversation.messages[-1] = reply
    if new == [{"role": "assistant", "content": ""}]:  # how older schedulers ask the model to go on
        new = []
    if goes_on and (added or not new):
        conversation.continue_reply(added)
    if goes_on and new:
        conversation.add_messages(new)

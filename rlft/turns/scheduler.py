"""ms-swift's MultiTurnScheduler, and the adapter that lets one answer the model."""

import inspect
import uuid
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlft.arguments.turns import TurnArguments
from rlft.data.layouts import Message
from rlft.errors import UserError
from rlft.plugins import describe, find_named, swift_stand_in
from rlft.rewards.runners import Failed
from rlft.turns.episode import Episode
from rlft.turns.waiting import TimedOut, Waiter

# Schedulers by the names that --multi_turn_scheduler uses. Plugins add theirs.
multi_turns: dict[str, Any] = {}

_SWIFT_ONLY = ("math_tip_trick", "math_tip_trick_multi_turn", "thinking_tips_scheduler", "openenv_scheduler")


@dataclass
class RolloutInferRequest:
    messages: list[Message]
    data_dict: dict[str, Any] = field(default_factory=dict)  # the dataset's row
    uuid: str = field(default_factory=lambda: uuid.uuid4().hex)


class MultiTurnScheduler:
    """One instance serves all trajectories at once. Any method may be a coroutine; the others run on threads."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *args: Any, **kwargs: Any) -> None:
        self.infer_engine, self.max_turns = infer_engine, max_turns
        self._tokenizer = kwargs.get("tokenizer") or getattr(infer_engine, "tokenizer", None)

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
        """Release what the trajectory held, however it ended. ms-swift has no such hook."""

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Any) -> list[float]:
        return [entry["logprob"] for entry in response_choice.logprobs["content"]]


class Scheduled:
    """Shows an episode to a scheduler in ms-swift's terms, and applies what the scheduler changes."""

    def __init__(self, args: TurnArguments, tokenizer: Any) -> None:
        assert args.multi_turn_scheduler
        self._scheduler, self._seconds = _build(args.multi_turn_scheduler, args, tokenizer), args.scheduler_timeout
        self._waiter = Waiter()

    def start(self, episode: Episode) -> None:
        row = deepcopy(episode.prompt.columns) | {"messages": deepcopy(episode.messages)}
        episode.state = RolloutInferRequest(deepcopy(episode.messages), row)
        self._call("on_trajectory_start", [episode.state])
        episode.begin(_texts(episode.state.messages))

    def respond(self, episode: Episode, is_last: bool) -> bool:
        request = episode.state
        request.messages = [dict(message) for message in episode.messages]
        choice = _choice(episode)
        result = self._outcome("on_turn_end", episode, request, choice, episode.turn)
        finished = self._call("check_finished", request, choice, episode.turn)
        goes_on = not (result.get("done", finished) or is_last)
        if goes_on:
            result |= self._outcome("step", episode, request, choice, episode.turn)
            episode.state = result.get("infer_request", request)
        _apply(episode, _texts(episode.state.messages), result, goes_on)
        return goes_on

    def end(self, episode: Episode) -> None:
        self._call("on_trajectory_end", episode.state)

    def close(self) -> None:
        self._waiter.close()

    def _outcome(self, hook: str, episode: Episode, *arguments: Any) -> dict[str, Any]:
        result = self._call(hook, *arguments)
        if not isinstance(result, dict | None):
            raise Failed(f"returned a {type(result).__name__} from {hook}, not a dict such as {{'infer_request': ...}}")
        episode.infos |= (result or {}).get("rollout_infos") or {}
        return dict(result or {})

    def _call(self, hook: str, *arguments: Any) -> Any:
        try:
            return self._waiter.call(partial(getattr(self._scheduler, hook), *arguments), self._seconds)
        except TimedOut:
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
    offered = {"infer_engine": engine, "max_turns": args.max_turns, "tokenizer": tokenizer, "gym_env": args.gym_env}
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


def _choice(episode: Episode) -> SimpleNamespace:
    completion = episode.completion
    return SimpleNamespace(
        index=0,
        message=SimpleNamespace(role="assistant", content=episode.text, tool_calls=None),
        finish_reason=completion.finish_reason,
        token_ids=list(completion.token_ids),
        logprobs={"content": [{"logprob": logprob} for logprob in completion.logprobs]},
    )


def _texts(messages: list[Message]) -> list[Message]:
    if not messages or not all(isinstance(message["content"], str | None) for message in messages):
        raise Failed("left no messages, or one whose content is not text")
    return [message | {"content": message["content"] or ""} for message in messages]


def _apply(episode: Episode, messages: list[Message], result: dict[str, Any], goes_on: bool) -> None:
    count = len(episode.messages)
    if len(messages) < count or messages[: count - 1] != episode.messages[:-1]:
        raise Failed("changed earlier messages. A trajectory is trained as one sequence, so it can only grow")
    before, reply, new = episode.messages[-1]["content"], messages[count - 1], messages[count:]
    token_ids, loss_mask = result.get("response_token_ids"), result.get("response_loss_mask")
    # As in ms-swift, the ids decide what the model reads. Without them, only text added to the reply is encoded.
    added = reply["content"][len(before) :] if token_ids is None and reply["content"].startswith(before) else ""
    if token_ids is not None or loss_mask is not None:
        token_ids = list(episode.completion.token_ids if token_ids is None else token_ids)
        episode.edit_reply(token_ids, [True] * len(token_ids) if loss_mask is None else list(map(bool, loss_mask)))
    episode.messages[-1] = reply
    if new == [{"role": "assistant", "content": ""}]:  # how older schedulers ask the model to go on
        new = []
    if goes_on and (added or not new):
        episode.continue_reply(added)
    if goes_on and new:
        episode.add_messages(new)

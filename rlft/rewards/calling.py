"""From a reward's name to a call: finds it, builds it, gives it the arguments it asks for, and checks the result."""

import asyncio
import inspect
import math
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlft.data.episode import Episode
from rlft.data.layouts import is_conversational
from rlft.plugins import find_named, load_plugins
from rlft.rewards.builtin import BUILT_IN
from rlft.rewards.log_names import column_name, metric_name
from rlft.rewards.orm import ORM, orms
from rlft.rewards.shown import row_of, with_system
from rlft.runtime.workers import Failed

# What a reward can ask for besides the dataset's columns: ms-swift's names, then TRL's.
PROVIDED = (
    *("messages", "response_token_ids", "finish_reason", "is_truncated", "prompt_id", "request_id", "rollout_infos"),
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    *("trajectory_inputs", "dataset"),
)


class Signature:
    """How a reward wants to be called. In ms-swift's style, completions come first and are always text."""

    def __init__(self, target: Any, swift_style: bool) -> None:
        is_class = inspect.isclass(target)
        call = target if isinstance(target, partial) or inspect.isroutine(target) else target.__call__
        unbound = is_class and inspect.isfunction(inspect.getattr_static(target, "__call__", None))
        parameters = list(inspect.signature(call).parameters.values())[unbound:]
        self.swift_style = swift_style or issubclass(target if is_class else type(target), ORM)
        named = [p for p in parameters[self.swift_style :] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.required = [p.name for p in named if p.default is p.empty]
        self.accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in named]
        self.is_async = inspect.iscoroutinefunction(call)


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]
    openings: list[str]  # text that the template wrote at the start of each reply, such as <think>
    columns: tuple[str, ...]  # of all datasets; a row that lacks one gives None
    state: SimpleNamespace  # the part of transformers' TrainerState that a run has
    system: str  # the template's default system prompt, which ms-swift's plugins find in `messages`


@dataclass
class Graded:
    scores: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list] = field(default_factory=dict)
    troubles: dict[str, list[int]] = field(default_factory=dict)  # what went wrong, and for which completions


class ChatText(str):
    """Text that also reads as its messages, as in `text[0]["content"]`.

    TRL gives text for plain prompts and messages for chats. A plain prompt that we wrap in a chat is both, and
    functions written for either must not score it 0 in silence.
    """

    messages: list[dict]

    @classmethod
    def of(cls, text: str, messages: list[dict]) -> "ChatText":
        chat_text = cls(text)
        chat_text.messages = messages
        return chat_text

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.messages[-1][key]
        if isinstance(key, int) and -len(self.messages) <= key < len(self.messages):
            return self.of(str(self)[key:][:1], [self.messages[key]])
        return super().__getitem__(key)


class Caller:
    """One reward, built and ready to score batches, in whichever process it lives."""

    def __init__(self, target: Any, signature: Signature, options: SimpleNamespace, is_ours: bool = False) -> None:
        self._reward = _construct(target, options) if inspect.isclass(target) else target
        self._signature, self._is_ours = signature, is_ours
        self._loop: asyncio.AbstractEventLoop | None = None  # kept, since a reward's connections belong to it

    @classmethod
    def named(cls, entry: str, signature: Signature, options: SimpleNamespace) -> "Caller":
        """Find the reward again in a worker."""
        load_plugins(options.external_plugins)
        target = find_named(entry, orms, "reward")
        return cls(target, signature, options, target in BUILT_IN.values())

    def __call__(self, batch: Batch) -> Graded:
        result, signature = Graded(), self._signature
        values = _arguments(replace(batch, system="") if self._is_ours else batch, signature.swift_style, result)
        if self._is_ours:
            values.update(solution=[e.prompt.reference for e in batch.episodes], report=result.troubles.__setitem__)
        first = [values.pop("completions")] if signature.swift_style else []
        if signature.accepted is not None:
            values = {name: value for name, value in values.items() if name in signature.accepted}
        returned = self._reward(*first, **values)
        if inspect.isawaitable(returned):
            if self._loop is None or self._loop.is_running():  # running: an earlier call is stuck on it
                self._loop = asyncio.new_event_loop()
            returned = self._loop.run_until_complete(returned)
        result.scores = _checked(returned, len(batch.episodes))
        return result

    def close(self) -> None:
        if self._is_ours and hasattr(self._reward, "close"):
            self._reward.close()
        if self._loop and not self._loop.is_running():
            self._loop.close()


def constructor_parameters(target: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(target).parameters.values()) if inspect.isclass(target) else []


def _construct(target: type, options: SimpleNamespace) -> Any:
    """ms-swift 4 passes `args`; ms-swift 3 fills each parameter from the option of the same name."""
    available, parameters = {**vars(options), "args": options}, constructor_parameters(target)
    known = [p for p in parameters if p.name in available and p.kind is not p.VAR_POSITIONAL]
    values = {p.name: available[p.name] for p in known if available[p.name] is not None or p.default is p.empty}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        values["args"] = options
    return target(**values)


def _arguments(batch: Batch, swift_style: bool, result: Graded) -> dict[str, Any]:
    episodes = batch.episodes
    texts = [opening * swift_style + episode.text for opening, episode in zip(batch.openings, episodes, strict=True)]
    prompts: list[Any] = [_prompt(episode, batch.system * swift_style) for episode in episodes]
    replies: list[Any] = [_replies(episode, text) for episode, text in zip(episodes, texts, strict=True)]
    rows = [row_of(episode.prompt) for episode in episodes]
    columns = dict.fromkeys([*batch.columns, *(name for row in rows for name in row)])
    cells: dict[str, list] = {name: [row.get(name) for row in rows] for name in columns}
    cells |= {
        "messages": [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)],
        "response_token_ids": list(map(_response_ids, episodes)),
        "finish_reason": [episode.finish_reason for episode in episodes],
        "is_truncated": [episode.finish_reason == "length" for episode in episodes],
        "prompt_id": cells.get("prompt_id") or _prompt_ids(episodes, swift_style),
        "request_id": [episode.request_id for episode in episodes],
        "rollout_infos": [dict(episode.infos) for episode in episodes],
    }
    for i, episode in enumerate(episodes):
        if prompts[i] and not is_conversational(episode.prompt.columns):
            prompts[i] = ChatText.of(prompts[i][-1]["content"], prompts[i])
            replies[i] = ChatText.of(texts[i], replies[i])
    trajectories = {e.request_id: [{k: v[i] for k, v in cells.items()}] for i, e in enumerate(episodes) if e.replies}
    return {
        **{name.lower(): values for name, values in cells.items()},  # a spreadsheet's Answer is also `answer`
        **cells,
        **({"trajectory_inputs": trajectories} if trajectories else {}),
        "prompts": prompts,
        "completions": texts if swift_style else replies,
        "completion_ids": [episode.token_ids for episode in episodes],
        "trainer_state": batch.state,
        "log_metric": lambda name, value: result.metrics.append((metric_name(str(name)), float(value))),
        "log_extra": lambda name, values: result.extras.update({column_name(str(name)): list(map(_loggable, values))}),
    }


def _prompt(episode: Episode, system: str) -> list[dict]:
    """After several turns, the messages stay as the scheduler left them."""
    return with_system([dict(message) for message in episode.prompt.messages], "" if episode.replies else system)


def _response_ids(episode: Episode) -> list:
    """Flat for one turn, and one list per reply for several."""
    if not episode.replies:
        return episode.token_ids
    return [list(ids) for ids in episode.scheduled_ids or episode.reply_ids or [episode.token_ids]]


def _prompt_ids(episodes: list[Episode], swift_style: bool) -> list[str]:
    if not swift_style:
        return [episode.prompt.source for episode in episodes]
    numbers: dict[str, int] = {}
    return [f"prompt_{numbers.setdefault(episode.prompt.source, len(numbers))}" for episode in episodes]


def _replies(episode: Episode, text: str) -> list[dict]:
    *earlier, last = episode.replies or [{"role": "assistant"}]
    return [*map(dict, earlier), last | {"content": text}]


def _loggable(value: Any) -> Any:
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _checked(returned: Any, count: int) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple):
        raise Failed(f"returned {returned!r:.60}, not a list with one number per completion", 0)
    if len(values) != count:
        raise Failed(f"returned {len(values)} values for {count} completions", 0)
    scores = []
    for index, value in enumerate(values):
        if value is not None and not _is_finite(value):
            raise Failed(f"returned {value!r:.60}. Return a finite number, or None for no score", index)
        scores.append(None if value is None else float(value))
    return scores


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # text, a list, or a tensor of several values
        return False

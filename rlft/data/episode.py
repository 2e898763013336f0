"""The unit that is rewarded: one attempt at a prompt, of one or more turns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from random import Random
from typing import Any, Self

from rlft.data.prompt import Prompt
from rlft.data.sample import Sample

_ELSEWHERE = Prompt((), [], {}, "")
_IDS = Random()  # which no seed reaches


def new_request_id() -> str:
    return f"chatcmpl-{_IDS.getrandbits(128):032x}"


@dataclass(eq=False)
class Episode:
    """It counts once in its group and in every normaliser, however many samples it has."""

    id: int = 0  # its place in the run
    group: int = 0  # the place of its prompt. Episodes are compared within their group
    samples: list[Sample] = field(default_factory=list)
    finish_reason: str = "stop"
    sampled_tokens: int = 0
    scores: list[float | None] = field(default_factory=list)  # one for each reward; None if it gave none
    metrics: dict[str, float] = field(default_factory=dict)  # from its harness and its rewards, logged as means
    kl: float = 0.0  # from the reference, summed over its tokens, if that is part of the reward
    advantage: float = 0.0
    # Only the rank that played it has these:
    prompt: Prompt = _ELSEWHERE
    seed: int = 0
    text: str = ""  # the last reply
    replies: list[dict[str, Any]] | None = None  # with several turns, the messages after the prompt
    transcript: str = ""  # all that followed the prompt, as text
    reply_ids: list[list[int]] | None = None  # the sampled ids, turn by turn
    scheduled_ids: list[list[int]] = field(default_factory=list)  # of each reply, as a scheduler left them
    request_id: str = field(default_factory=new_request_id)  # a scheduler knows it as `uuid`
    infos: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # what its rewards gave to log_extra

    @cached_property
    def token_ids(self) -> list[int]:
        """Once it is played, all that follows the prompt, with what the model only read."""
        return list(chain.from_iterable(sample.token_ids.tolist() for sample in self.samples))

    @property
    def loss_tokens(self) -> int:
        return sum(sample.loss_tokens for sample in self.samples)

    def outline(self) -> dict[str, Any]:
        """What every rank knows of it before it is scored, as JSON values."""
        known = {name: getattr(self, name) for name in ("id", "group", "finish_reason", "sampled_tokens")}
        return known | {"samples": [sample.outline() for sample in self.samples]}

    @classmethod
    def from_outline(cls, outline: Mapping[str, Any]) -> Self:
        return cls(**{**outline, "samples": list(map(Sample.from_outline, outline["samples"]))})


def samples_of(episodes: Iterable[Episode]) -> list[Sample]:
    """Each once, in order."""
    return [sample for episode in dict.fromkeys(episodes) for sample in episode.samples]


def groups_of(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())

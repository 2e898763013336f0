"""The contract between the trainer and every sampling engine: token ids in, token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal, Protocol

from rlft.errors import RunError

STOPPING = Event()  # set once a signal has asked the run to save and stop


class Lost(RunError):
    """A server failed or was restarted. It may come back, without the trainer's weights."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Every value that shapes a sample. An engine inherits none from the model's generation config."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy, and reports log-probs at temperature 1
    top_p: float = 1.0
    top_k: int = 0  # 0 means all tokens
    stop_token_ids: tuple[int, ...] = ()
    stop_words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """One completion to sample, from a random stream of its own."""

    prompt_ids: tuple[int, ...]
    seed: int  # in [0, 2**63)


@dataclass(frozen=True)
class Completion:
    """Exactly what was sampled: a stop token is included, and nothing is appended after a cut."""

    token_ids: list[int]
    # log softmax(logits / temperature) over the whole vocabulary, whatever top_p and top_k removed.
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class Engine(Protocol):
    """Samples from the policy. All ranks call each method together, a rank without requests too."""

    def sync_weights(self) -> None:
        """Take the policy's current weights. Called before the first `generate` and after every change."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample one completion per request, in order. Requests that share a prompt are adjacent."""

    def close(self) -> None:
        """Release memory, connections and child processes."""

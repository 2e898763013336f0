"""Plays trajectories out on any engine. Those that are ready are sampled while the others wait for their tools."""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rlft.arguments.rlhf import RLHFArguments
from rlft.arguments.turns import TurnArguments
from rlft.data.layouts import BadRow
from rlft.data.prompt import Prompt
from rlft.data.template import Template
from rlft.engines.engine import Completion, Engine, Request, Sampling
from rlft.errors import CollectiveError, RunError, UserError
from rlft.plugins import describe, swift_stand_in
from rlft.runtime.workers import Failed, in_background
from rlft.turns.conversation import Episode, Trajectory
from rlft.turns.scheduler import Scheduled
from rlft.turns.seams import Seams
from rlft.turns.toolbox import Toolbox

# An engine call costs much the same for few requests as for many, so late ones get this share of the last call's time.
_PATIENCE_SHARE, _LEAST_PATIENCE = 0.25, 0.1
_CLEAN_UP_SECONDS = 10


class Partner(Protocol):
    """Whatever answers the model. It is called on many threads at once, and by one at a time for each episode."""

    def start(self, episode: Episode) -> None:
        """Before the first reply."""

    def respond(self, episode: Episode, is_last: bool) -> bool:
        """After each reply. Returns whether another is wanted, which it never is after the last."""

    def end(self, episode: Episode) -> None:
        """Release what the episode held."""

    def close(self) -> None:
        """Release what the run held."""


@dataclass
class Turns:
    args: TurnArguments
    partner: Partner
    seams: Seams
    max_length: int  # of a prompt with its trajectory

    @classmethod
    def of(cls, args: RLHFArguments, template: Template, stop_token_ids: Sequence[int], max_length: int) -> "Turns":
        seams, options = Seams(template, stop_token_ids), args.turns
        if options.tools:
            return cls(options, Toolbox(options, args.reward.external_plugins, seams), seams, max_length)
        return cls(options, Scheduled(options, template.tokenizer), seams, max_length)

    def play(
        self,
        engine: Engine,
        sampling: Sampling,
        starts: Sequence[tuple[Prompt, int]],
        gather: Callable[[list[Any]], list[Any]],
    ) -> list[Trajectory]:
        """One trajectory per prompt and seed. All ranks call this together, and `gather` joins their lists."""
        episodes = [Episode(prompt, seed, self.seams, self.max_length) for prompt, seed in starts]
        with swift_stand_in():  # plugins import inside their methods too
            busy = {episode: self._work(self._start, episode, sampling) for episode in episodes}
            try:
                self._play(engine, sampling, busy, gather)
            except BaseException:
                self._abandon(busy)
                raise
        return [episode.finish(self.args.loss_scale == "last_round") for episode in episodes]

    def close(self) -> None:
        self.partner.close()

    def _play(self, engine: Engine, sampling: Sampling, busy: dict[Episode, Future], gather: Callable) -> None:
        """`busy` holds the episodes that are not over. Each one's future says whether it wants another reply."""
        patience = _LEAST_PATIENCE
        problems: list[str] = []  # this rank's, which all ranks raise together
        while True:
            done, _ = wait(busy.values(), patience)
            problems += [str(future.exception()) for future in done if future.exception()]
            for episode in [e for e, future in busy.items() if future in done and not problems and not future.result()]:
                del busy[episode]
            rooms = {e: min(sampling.max_tokens, e.limit - len(e.token_ids)) for e in busy if busy[e] in done}
            # Every rank makes the same calls with the same limit, whatever its own episodes are doing.
            counts, widths, troubles = zip(*gather([(len(busy), max([0, *rooms.values()]), problems[:1])]), strict=True)
            if any(troubles):
                raise RunError(next(filter(None, troubles))[0])
            if not any(counts):
                return
            if not (width := max(widths)):
                time.sleep(0 if busy else patience)
                continue
            # A long episode waits for a narrower call, if this one could run past the engine's context.
            ready = [episode for episode in rooms if len(episode.token_ids) + width <= self.max_length]
            started = time.monotonic()
            try:
                completions = engine.generate(list(map(_request, ready)), replace(sampling, max_tokens=width))
            except CollectiveError:
                raise
            except RunError as error:
                problems.append(str(error))
                continue
            patience = max(_LEAST_PATIENCE, _PATIENCE_SHARE * (time.monotonic() - started))
            for episode, completion in zip(ready, completions, strict=True):
                busy[episode] = self._work(self._advance, episode, _cut(completion, rooms[episode]))

    def _start(self, episode: Episode, sampling: Sampling) -> bool:
        self.partner.start(episode)
        if episode.prompt_length >= self.max_length:
            raise Failed(f"made a prompt of {episode.prompt_length:,} tokens, which leaves no room. Raise --max_length")
        if self.args.completion_length_limit_scope == "total":
            episode.limit = min(episode.limit, episode.prompt_length + sampling.max_tokens)
        return True

    def _advance(self, episode: Episode, completion: Completion) -> bool:
        episode.add_reply(completion)
        # A scheduler may take back all that was sampled, so length alone would not end every trajectory.
        goes_on = self.partner.respond(episode, is_last=episode.turn >= (self.args.max_turns or self.max_length))
        episode.overflowed |= goes_on and len(episode.token_ids) >= episode.limit
        if goes_on and not episode.overflowed:
            return True
        self.partner.end(episode)
        return False

    def _work(self, function: Callable[..., bool], episode: Episode, *arguments: Any) -> Future:
        def attempt() -> bool:
            who = f"the scheduler {self.args.multi_turn_scheduler}" if self.args.multi_turn_scheduler else "a tool"
            try:
                return function(episode, *arguments)
            except Failed as failure:
                problem = f"{who} {failure.problem}."
            except (BadRow, UserError, RunError) as error:
                problem = str(error)
            except (Exception, SystemExit) as error:
                problem = f"{who} raised {describe(error)}."
            raise RunError(f"On {episode.prompt.source}, turn {episode.turn}: {problem}")

        return in_background(attempt)

    def _abandon(self, busy: dict[Episode, Future]) -> None:
        """Environments hold processes and leases, so they get a moment to close before the error is shown."""

        def end(episode: Episode) -> None:
            with suppress(RunError):
                if not busy[episode].result():
                    return
            self.partner.end(episode)

        wait([in_background(end, episode) for episode in busy], _CLEAN_UP_SECONDS)


def _request(episode: Episode) -> Request:
    """The first turn is sampled as it would be in a run without turns."""
    seed = random.Random(f"{episode.seed}/{episode.turn}").getrandbits(63) if episode.turn else episode.seed
    return Request(tuple(episode.token_ids), seed)


def _cut(completion: Completion, room: int) -> Completion:
    if len(completion.token_ids) <= room:
        return completion
    return Completion(completion.token_ids[:room], completion.logprobs[:room], "length")

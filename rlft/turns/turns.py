"""The harness for several turns, in which tools, a scheduler or an environment answer the model."""

import asyncio
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol

from rlft.data.episode import Episode
from rlft.data.layouts import BadRow
from rlft.data.sample import Prefix
from rlft.data.template import Template
from rlft.engines.engine import Completion, Engine, Request, Sampling
from rlft.errors import RunError, UserError
from rlft.plugins import describe, swift_stand_in
from rlft.runtime.workers import Failed, in_background
from rlft.turns.conversation import Conversation
from rlft.turns.scheduler import Scheduled
from rlft.turns.seams import Seams
from rlft.turns.toolbox import Toolbox


class Partner(Protocol):
    """Whatever answers the model. It is called on many threads at once, and by one at a time for each conversation."""

    def start(self, conversation: Conversation) -> None:
        """Before the first reply."""

    def respond(self, conversation: Conversation, is_last: bool) -> bool:
        """After each reply. Returns whether another is wanted, which it never is after the last."""

    def end(self, conversation: Conversation) -> None:
        """Release what the conversation held."""

    def close(self) -> None:
        """Release what the run held."""


class Turns:
    def __init__(self, job: Any, template: Template, stop_token_ids: Sequence[int], max_length: int) -> None:
        """`job` is that of `rlhf` or of `infer`. `max_length` bounds a prompt with all its turns."""
        self.args, self.seams, self.max_length = job.turns, Seams(template, stop_token_ids), max_length
        self.partner: Partner = (
            Toolbox(self.args, job.reward.external_plugins, self.seams)
            if self.args.tools
            else Scheduled(self.args, template.tokenizer)
        )
        self._open = ExitStack()
        self._open.enter_context(swift_stand_in())  # plugins import inside their methods too
        self._open.callback(self.partner.close)

    async def play(self, episode: Episode, engine: Engine, sampling: Sampling) -> None:
        conversation = Conversation(episode.prompt, episode.request_id, self.seams, self.max_length)
        work = self._work(self._start, conversation, sampling)
        try:
            while await asyncio.wrap_future(work):
                # The first turn is sampled as it would be in a run without turns.
                turn, room = conversation.turn, conversation.limit - len(conversation.token_ids)
                seed = random.Random(f"{episode.seed}/{turn}").getrandbits(63) if turn else episode.seed
                limited = replace(sampling, max_tokens=min(sampling.max_tokens, room))
                reply = await engine.generate(Request(Prefix.of(conversation.token_ids), seed, limited, episode.id))
                work = self._work(self._advance, conversation, reply)
        except BaseException:
            await asyncio.wait([asyncio.wrap_future(in_background(self._abandon, conversation, work))])
            raise
        conversation.record(episode, last_reply_only=self.args.loss_scale == "last_round")

    def close(self) -> None:
        self._open.close()

    def _start(self, conversation: Conversation, sampling: Sampling) -> bool:
        self.partner.start(conversation)
        if (length := conversation.prompt_length) >= self.max_length:
            raise Failed(f"made a prompt of {length:,} tokens, which leaves no room. Raise --max_length")
        if self.args.completion_length_limit_scope == "total":
            conversation.limit = min(conversation.limit, length + sampling.max_tokens)
        return True

    def _advance(self, conversation: Conversation, completion: Completion) -> bool:
        conversation.add_reply(completion)
        # A scheduler may take back all that was sampled, so length alone would not end every episode.
        goes_on = self.partner.respond(conversation, conversation.turn >= (self.args.max_turns or self.max_length))
        conversation.overflowed |= goes_on and len(conversation.token_ids) >= conversation.limit
        if goes_on and not conversation.overflowed:
            return True
        self.partner.end(conversation)
        return False

    def _work(self, function: Callable[..., bool], conversation: Conversation, *arguments: Any) -> Future:
        """On a thread, because users' code may block. The result says whether another reply is wanted."""

        def attempt() -> bool:
            who = f"the scheduler {self.args.multi_turn_scheduler}" if self.args.multi_turn_scheduler else "a tool"
            try:
                return function(conversation, *arguments)
            except Failed as failure:
                problem = f"{who} {failure.problem}."
            except (BadRow, UserError, RunError) as error:
                problem = str(error)
            except (Exception, SystemExit) as error:
                problem = f"{who} raised {describe(error)}."
            raise RunError(f"On {conversation.prompt.source}, turn {conversation.turn}: {problem}")

        return in_background(attempt)

    def _abandon(self, conversation: Conversation, work: Future) -> None:
        with suppress(RunError):
            if not work.result():
                return
        with suppress(Exception):  # what ended the episode is the error to show
            self.partner.end(conversation)

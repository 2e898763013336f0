"""An episode of several turns while it grows, as messages and as token ids."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rlft.data.episode import Episode
from rlft.data.layouts import Chat, Message, read_chat
from rlft.data.prompt import Prompt
from rlft.data.sample import Sample
from rlft.engines.engine import Completion
from rlft.runtime.workers import Failed
from rlft.turns.seams import Seams


class Conversation:
    """Ids are only ever added at the end, or taken from the end of the last reply."""

    def __init__(self, prompt: Prompt, request_id: str, seams: Seams, limit: int) -> None:
        """`limit` is the most tokens. Like `token_ids`, it includes the prompt's."""
        self.prompt, self.request_id, self.seams, self.limit = prompt, request_id, seams, limit
        self.variables, self.overflowed = read_chat(prompt.columns, None).variables, False
        self.spans: list[slice] = []  # of each turn's sampled ids
        self.scheduled_ids: list[list[int]] = []
        self.infos: dict[str, Any] = {}
        self.metrics: dict[str, float] = {}
        self.state: Any = None  # of whatever answers the model
        self.version = 0  # of the weights that began it
        self.begin(deepcopy(prompt.messages))

    def begin(self, messages: list[Message]) -> None:
        """Open with these messages, which need not be the dataset's. --system applies unless they have their own."""
        if (system := self.seams.template.system) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        is_new = messages != self.prompt.messages
        ids = self.seams.template.encode(Chat(messages, None, self.variables)) if is_new else self.prompt.token_ids
        self.messages, self.token_ids = messages, list(ids)
        self.logprobs, self.loss_mask = [0.0] * len(ids), [False] * len(ids)
        self.prompt_length, self._prompt_messages = len(ids), len(messages)

    @property
    def turn(self) -> int:
        return len(self.spans)

    @property
    def closed(self) -> bool:
        return self.token_ids[-1] in self.seams.stop_token_ids

    def add_reply(self, completion: Completion) -> None:
        """A reply that follows no new message goes on with the last one."""
        start = len(self.token_ids)
        self.token_ids += completion.token_ids
        self.logprobs += completion.logprobs
        self.loss_mask += [True] * len(completion.token_ids)
        self.spans.append(slice(start, len(self.token_ids)))
        self.completion, self.version = completion, self.version if self.turn > 1 else completion.version
        self.text = self.seams.decode(completion.token_ids[: -1 if self.closed else None])
        before = self.messages.pop()["content"] if self.turn > 1 and self.messages[-1]["role"] == "assistant" else ""
        self.messages.append({"role": "assistant", "content": before + self.text})
        self._replied = len(self.messages)

    def reply_parser(self, tools: Any) -> Callable[[], tuple[Message, list[dict]] | None]:
        """`Seams.parse` for the reply that is now the last."""
        return partial(self.seams.parse, self.completion.token_ids, self.token_ids[: self.spans[-1].start], tools)

    def edit_reply(self, token_ids: list[int], loss_mask: list[bool]) -> None:
        """Keep some of the last reply's leading ids, and add others that are only read."""
        sampled, start = self.completion, self.spans[-1].start
        same = [a == b for a, b in zip(token_ids, sampled.token_ids, strict=False)]
        kept = [*same, False].index(False)
        if len(loss_mask) != len(token_ids) or any(loss_mask[kept:]):
            raise Failed(
                "would train on tokens that the model did not sample. response_token_ids must begin with ids from "
                "response_choice.token_ids, and response_loss_mask must be as long, with 0 for all that follow"
            )
        self.token_ids[start:], self.loss_mask[start:] = token_ids, loss_mask
        self.logprobs[start:] = sampled.logprobs[:kept] + [0.0] * (len(token_ids) - kept)
        self.spans[-1] = slice(start, start + kept)

    def continue_reply(self, text: str) -> None:
        """The model will go on with its last message, after `text`. So its stop token is taken back."""
        if self.closed and len(self.token_ids) > self.spans[-1].start:
            del self.token_ids[-1], self.logprobs[-1], self.loss_mask[-1]
            self.spans[-1] = slice(self.spans[-1].start, min(self.spans[-1].stop, len(self.token_ids)))
        if self._may_fit(len(text)):
            self._read(self.seams.encode(text))

    def add_messages(self, messages: list[Message]) -> None:
        """A final assistant message is the beginning of the next reply."""
        opening = messages[-1]["content"] or "" if messages[-1]["role"] == "assistant" else None
        shown = messages if opening is None else messages[:-1]
        if self._may_fit(sum(len(message["content"]) for message in shown)):
            seam = self.seams.between(self.messages[-1], self.closed, shown, self.variables)
            self._read(seam + (self.seams.encode(opening) if opening else []))
            self.messages += [*shown, *([{"role": "assistant", "content": opening}] if opening else [])]

    def record(self, episode: Episode, last_reply_only: bool) -> None:
        """Whatever follows the last reply was never read by the model, and is left out."""
        start, last = self.prompt_length, self.spans[-1]
        if last.stop == start:  # a scheduler took the only reply back, and a sample cannot be empty
            self._read(self.completion.token_ids[:1])
        end, trained_from = max(last.stop, start + 1), last.start if last_reply_only else start
        mask = np.array([False] * (trained_from - start) + self.loss_mask[trained_from:end], bool)
        messages = _plain(self.messages[: self._replied])
        asked, replies = messages[: self._prompt_messages], messages[self._prompt_messages :]
        prompt = replace(self.prompt, token_ids=tuple(self.token_ids[:start]), messages=asked)
        logprobs = np.array(self.logprobs[start:end], np.float32)[mask]
        fields = {"rollout_logprobs": logprobs, "teacher_prefix": prompt.teacher_prefix, "version": self.version}
        episode.prompt, episode.replies = prompt, replies
        episode.samples = [Sample.of(prompt.prefix, self.token_ids[start:end], mask, **fields)]
        episode.text, episode.reply_ids = messages[-1]["content"], [self.token_ids[span] for span in self.spans]
        is_closed = self.token_ids[end - 1] in self.seams.stop_token_ids
        episode.transcript = self.seams.decode(self.token_ids[start : end - is_closed])
        episode.finish_reason = "length" if self.overflowed else self.completion.finish_reason
        episode.sampled_tokens = sum(map(len, episode.reply_ids))
        episode.metrics = self.metrics | {"num_turns": self.turn}
        episode.scheduled_ids, episode.infos = self.scheduled_ids, _plain(self.infos) | {"num_turns": self.turn}

    def _read(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self.logprobs += [0.0] * len(token_ids)
        self.loss_mask += [False] * len(token_ids)

    def _may_fit(self, chars: int) -> bool:
        """A huge observation ends the episode without being tokenised."""
        self.overflowed |= chars > self.seams.template.most_chars(self.limit - len(self.token_ids))
        return not self.overflowed


def _plain(value: Any) -> Any:
    """As JSON values, which reach the rewards' processes."""
    text = json.dumps(value, skipkeys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text)

"""Scores completions with all of a run's rewards at once."""

import itertools
import logging
import math
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from rlft.arguments.fields import options_of
from rlft.arguments.parsing import value_of
from rlft.arguments.values import did_you_mean
from rlft.data.episode import Episode
from rlft.data.layouts import REFERENCE_COLUMNS
from rlft.data.prompts import PromptSet
from rlft.errors import RunError, UserError
from rlft.plugins import find_named, load_plugins, refuse_registered
from rlft.rewards.answers.reasoning import left_open
from rlft.rewards.builtin import BUILT_IN, Accuracy, GymReward
from rlft.rewards.calling import PROVIDED, Batch, Caller, Graded, Signature, constructor_parameters
from rlft.rewards.judge import Judge
from rlft.rewards.orm import orms
from rlft.rewards.shown import TAIL_TOKENS, default_system, opening
from rlft.runtime.workers import Failed, InProcess, Stuck, Worker, in_background, in_parallel

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30  # between notices that a reward is still running


class _Reward:
    """One reward and the runners that it is called in."""

    def __init__(self, name: str, target: Any, options: SimpleNamespace, by_name: bool, is_ours: bool) -> None:
        self.name, self.target, self.is_ours = name, target, is_ours
        self.signature = Signature(target, swift_style=is_ours or (by_name and name in orms))
        self.needs_main_thread = False
        # Our own code ends by itself, unless it waits on a server.
        self._seconds = math.inf if is_ours and target is not Judge else options.reward_timeout
        self._runners: Sequence[Worker | InProcess]
        if not any(parameter.name == "tokenizer" for parameter in constructor_parameters(target)):
            options = SimpleNamespace(**{**vars(options), "tokenizer": None})  # a worker would import transformers
        # An ms-swift plugin's rewards may read what its scheduler or its environments keep in variables.
        shares_state = self.signature.swift_style and getattr(options, "multi_turn_scheduler", None)
        workers = (0 if shares_state else 1) if options.reward_workers is None else options.reward_workers
        if target is Judge or (by_name and not is_ours and workers):
            count = 1 if is_ours else workers  # each keeps its place in the batch, so that a run can be repeated
            self._runners = [Worker(Caller.named, name, self.signature, options) for _ in range(count)]
        else:
            self.needs_main_thread = not (by_name and is_ours) and not self.signature.is_async
            with self._starting():
                self._runners = [InProcess(Caller, target, self.signature, options, is_ours)]

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            raise UserError(f"The reward {self.name} cannot start: it {failure.problem}.") from failure.__cause__

    def check(self, prompts: PromptSet) -> None:
        columns = list(prompts.columns)
        if self.is_ours and self.target in (BUILT_IN["cosine"], Accuracy) and not prompts.has_references:
            raise UserError(
                f"The reward {self.name} needs a gold answer, and no row has one. The columns are {columns}. "
                """Name it solution or answer, or rename it: --columns '{"YOUR_COLUMN": "solution"}'"""
            )
        for name in () if self.is_ours else self.signature.required:
            if name not in (*columns, *map(str.lower, columns), *PROVIDED):
                wants_gold = name in REFERENCE_COLUMNS and name not in ("completion", "response", "output")
                golds = [each for each in columns if wants_gold and each.lower() in REFERENCE_COLUMNS]
                raise UserError(
                    f"The reward {self.name} takes {name!r}, but the data has no such column."
                    f"{did_you_mean(name, [*columns, *PROVIDED])} The columns are {columns}. "
                    f"""To rename one: --columns '{{"{next(iter(golds), "YOUR_COLUMN")}": "{name}"}}'"""
                )
        with self._starting():
            for runner in self._runners:
                runner.wait_until_ready()

    def score(self, batch: Batch) -> list[tuple[Batch, Graded]]:
        """Each runner takes a run of whole groups."""
        if len(self._runners) == 1:
            return [(batch, self._call(self._runners[0], batch))]
        parts = _split(batch, len(self._runners))
        return list(zip(parts, in_parallel(self._call, self._runners, parts), strict=True))

    def _call(self, runner: Worker | InProcess, batch: Batch) -> Graded:
        try:
            return runner.call(batch, self._seconds)
        except Failed as failure:
            where = self._locate(runner, batch, failure)
            hint = " If it is only slow, raise --reward_timeout." if isinstance(failure, Stuck) else ""
            raise RunError(f"On {where}, the reward {self.name} {failure.problem}.{hint}") from failure.__cause__

    def _locate(self, runner: Worker | InProcess, batch: Batch, failure: Failed) -> str:
        """A reward takes a whole batch, so the row at fault is found by trying the groups one by one."""
        groups = _split(batch, len(batch.episodes))
        if failure.index is not None or len(groups) == 1:
            return batch.episodes[failure.index or 0].prompt.source
        deadline = time.monotonic() + max(self._seconds, _PATIENCE_SECONDS)  # a new worker takes time to start
        for group in itertools.takewhile(lambda _: time.monotonic() < deadline, groups):
            try:
                runner.call(group, self._seconds)
            except Failed:
                return group.episodes[0].prompt.source
        return f"the batch of {len(groups)} rows that begins with {batch.episodes[0].prompt.source}"

    def close(self) -> None:
        for runner in self._runners:
            runner.close()


def _split(batch: Batch, most_parts: int) -> list[Batch]:
    episodes = batch.episodes
    starts = [i for i in range(len(episodes)) if i == 0 or episodes[i].prompt.source != episodes[i - 1].prompt.source]
    parts = min(most_parts, len(starts))
    cuts = [*(starts[part * len(starts) // parts] for part in range(parts)), len(episodes)]
    return [replace(batch, episodes=episodes[a:b], openings=batch.openings[a:b]) for a, b in itertools.pairwise(cuts)]


def _flat_options(args: Any, tokenizer: Any) -> SimpleNamespace:
    """The job's options by their flag names, as ms-swift gives them to a reward class."""
    job_type: Any = type(args)
    values = {name: value_of(args, name) for name in options_of(job_type)}
    values["reward_funcs"] = tuple(map(_name, values["reward_funcs"]))
    for name in ("cosine_max_len", "soft_max_length"):
        values[name] = values[name] or values["max_completion_length"]
    return SimpleNamespace(**values, tokenizer=tokenizer)


def _name(entry: str | Callable) -> str:
    if isinstance(entry, str):
        return entry
    function = getattr(entry, "func", entry)  # a partial has no name of its own
    return getattr(function, "__name__", type(function).__name__)


class Rewards:
    """The rewards of a job: its functions, then its models. `args` is any job with a `reward` group."""

    def __init__(self, args: Any, tokenizer: Any, device: Any, steps_per_epoch: float | None = None) -> None:
        reward = args.reward
        self._tokenizer, self._steps_per_epoch, self._system = tokenizer, steps_per_epoch, ""
        self._columns: tuple[str, ...] = ()
        self._troubles: Counter[tuple[str, str]] = Counter()
        self._rewards: list[_Reward] = []
        self.metrics: dict[str, float] = {}  # from the last `score`: what rewards gave to log_metric, and failures
        self.extras: list[dict[str, Any]] = []  # per episode of the last `score`: what rewards gave to log_extra
        load_plugins(reward.external_plugins)
        options = self._options = _flat_options(args, tokenizer)
        refuse_registered([*options.dataset, *options.val_dataset])
        for entry, target in [(entry, find_named(entry, orms, "reward")) for entry in reward.reward_funcs]:
            is_ours = any(target is ours for ours in BUILT_IN.values())
            self._rewards.append(_Reward(_name(entry), target, options, isinstance(entry, str), is_ours))
        for name in reward.reward_model:
            from rlft.rewards.model import RewardModel  # imports torch

            model = RewardModel(name, device, args.model.trust_remote_code, getattr(args, "dry_run", False))
            self._rewards.append(_Reward(name, model, options, by_name=False, is_ours=True))
        self._rewards.sort(key=lambda each: each.target is GymReward)  # last, where ms-swift has its weight
        names = [each.name for each in self._rewards]
        self.names = [f"{name}_{i + 1}" if name in names[:i] else name for i, name in enumerate(names)]
        self.weights = list(reward.reward_weights) or [1.0] * len(names)

    @property
    def needs_main_thread(self) -> bool:
        """Whether a reward runs on the thread that calls `score`. Elsewhere it could use no signals, nor be stopped."""
        return any(reward.needs_main_thread for reward in self._rewards)

    def check(self, prompts: PromptSet) -> None:
        """Refuse data that lacks what a reward needs, and a reward that cannot start."""
        self._columns = tuple(dict.fromkeys(self._columns + prompts.columns))
        self._system = default_system(prompts.template, {})
        for reward in self._rewards:
            reward.check(prompts)

    def score(self, episodes: Sequence[Episode], step: int, max_steps: int) -> list[list[float | None]]:
        """For each episode, one value per reward. None means that the reward gave it no score."""
        self.metrics, self.extras = {}, [{} for _ in episodes]
        if not episodes or not self._rewards:
            return [[] for _ in episodes]
        state = self._state(step, max_steps)
        batch = Batch(list(episodes), self._openings(episodes), self._columns, state, self._system)
        futures = {r: in_background(r.score, batch) for r in self._rewards if not r.needs_main_thread}
        results = {r: r.score(batch) for r in self._rewards if r.needs_main_thread}
        while len(results) < len(self._rewards):
            wait(futures.values(), _PATIENCE_SECONDS, FIRST_EXCEPTION)
            results |= {reward: future.result() for reward, future in futures.items() if future.done()}
            if slow := [reward.name for reward in futures if reward not in results]:
                logger.warning("Still waiting for the reward %s.", " and ".join(slow))
        columns = [self._collect(name, results[r]) for name, r in zip(self.names, self._rewards, strict=True)]
        return [list(scores) for scores in zip(*columns, strict=True)]

    def _state(self, step: int, max_steps: int) -> SimpleNamespace:
        steps_per_epoch = self._steps_per_epoch or max(max_steps, 1)
        return SimpleNamespace(
            global_step=step,
            max_steps=max_steps,
            epoch=step / steps_per_epoch,
            num_train_epochs=math.ceil(max_steps / steps_per_epoch),
            train_batch_size=getattr(self._options, "per_device_train_batch_size", None),
            **{name: getattr(self._options, name, None) for name in ("logging_steps", "eval_steps", "save_steps")},
            is_world_process_zero=os.environ.get("RANK", "0") == "0",
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
        )

    def _openings(self, episodes: Sequence[Episode]) -> list[str]:
        tails = list(map(self._before_reply, episodes))
        decode = self._tokenizer.decode
        found = {tail: left_open(decode(list(tail))) or opening(self._tokenizer, tail) for tail in set(tails)}
        return [found[tail] for tail in tails]

    def _before_reply(self, episode: Episode) -> tuple[int, ...]:
        """The last tokens before the last reply. One that was sampled in parts is taken to open as the first did."""
        last = episode.reply_ids[-1] if episode.reply_ids else []
        earlier = episode.token_ids[: -len(last)] if last else []
        if earlier and len(episode.text) > len(self._tokenizer.decode(last)):
            earlier = []
        return (*episode.prompt.token_ids[-TAIL_TOKENS:], *earlier[-TAIL_TOKENS:])[-TAIL_TOKENS:]

    def _collect(self, name: str, parts: list[tuple[Batch, Graded]]) -> list[float | None]:
        scores: list[float | None] = []
        logged, failures = defaultdict(list), 0
        for part, result in parts:
            for metric, value in result.metrics:
                logged[metric].append(value)
            for column, values in result.extras.items():
                for extras, value in zip(self.extras[len(scores) :], values[: len(part.episodes)], strict=False):
                    extras[column] = value
            for trouble, indices in result.troubles.items():
                failures += len(indices)
                self.metrics[f"rewards/{name}/failures"] = failures
                if indices:
                    self._warn(name, trouble, len(indices), part.episodes[indices[0]].prompt.source)
            scores += result.scores
        self.metrics |= {metric: statistics.fmean(values) for metric, values in logged.items()}
        return scores

    def _warn(self, name: str, trouble: str, count: int, source: str) -> None:
        """Speak up the first time, and whenever the total doubles."""
        before = self._troubles[name, trouble]
        self._troubles[name, trouble] = total = before + count
        if total.bit_length() > before.bit_length():
            logger.warning("Reward %s: %d completions so far %s. The latest is for %s.", name, total, trouble, source)

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

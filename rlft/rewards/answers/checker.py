"""Grades a batch. Answers that need algebra are shared among worker processes, each under a time limit."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from rlft.rewards.answers.finding import Answer, final_answer
from rlft.rewards.answers.kinds import Gold, Verdict, gold_answers
from rlft.runtime.workers import Failed, Worker, WorkerPool, in_parallel

CHECK_SECONDS = 10.0  # per answer: sympy never returns from some, such as 9^9^9^9
_PAIRS_PER_WORKER = 16

_Pair = tuple[str, str]


def _make_verifier() -> Callable[[_Pair], bool]:
    from rlft.rewards.answers.maths import make_verifier  # only workers import sympy

    return make_verifier()


def _verdict(gold: Gold, answer: Answer) -> Verdict:
    claims, rest = answer
    if not claims or (rest and gold.is_contested(rest)):
        return False
    if len(claims) == 1:
        given = claims[0].text
        if given == gold.text:
            return True
        if given.isdigit() and gold.text.isdigit() and (given + gold.text).isascii():
            return given.lstrip("0") == gold.text.lstrip("0")
    return gold.check(claims)


class AnswerChecker:
    """Gives 1 or 0 for each completion, and None where there is no gold answer."""

    def __init__(self, max_workers: int | None = None, seconds: float = CHECK_SECONDS) -> None:
        per_rank = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._pool = WorkerPool(max_workers or max(1, min(8, per_rank)), _make_verifier, exit_seconds=0)
        self._seconds = seconds
        self._in_use = threading.Lock()  # schedulers call from many threads
        self.given_up: list[int] = []  # completions of the last call that scored 0 because their check was stopped

    def __call__(
        self, completions: Sequence[str], golds: Sequence[Any], cut_off: Sequence[bool] | None = None
    ) -> list[float | None]:
        scores: list[float | None] = []
        undecided: dict[int, list[tuple[_Pair, ...]]] = {}
        answers = map(final_answer, completions, cut_off or [False] * len(completions))
        for answer, cell in zip(answers, golds, strict=True):
            verdicts = [_verdict(gold, answer) for gold in gold_answers(cell)]
            if True not in verdicts and any(verdicts):
                undecided[len(scores)] = [pairs for pairs in verdicts if isinstance(pairs, tuple)]
            scores.append(float(True in verdicts) if verdicts else None)
        with self._in_use:
            equal = self._verify([pair for options in undecided.values() for pairs in options for pair in pairs])
        given_up = []
        for index, options in undecided.items():
            scores[index] = float(any(all(map(equal.get, pairs)) for pairs in options))
            if not scores[index] and any(pair not in equal for pairs in options for pair in pairs):
                given_up.append(index)
        self.given_up = given_up
        return scores

    def _verify(self, pairs: list[_Pair]) -> dict[_Pair, bool]:
        """A pair whose check was stopped is left out."""

        def drain(worker: Worker) -> None:
            for pair in queue:
                worker.wait_until_ready()  # a checker that cannot start is an error, not a wrong answer
                try:
                    equal[pair] = worker.call(pair, self._seconds)
                except Failed:
                    continue

        todo, equal = list(dict.fromkeys(pairs)), dict[_Pair, bool]()
        queue = iter(todo)
        in_parallel(drain, self._pool.at_least(math.ceil(len(todo) / _PAIRS_PER_WORKER))[: len(todo)])
        return equal

    def close(self) -> None:
        self._pool.close()

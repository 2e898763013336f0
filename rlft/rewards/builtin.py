"""The built-in rewards, with ms-swift's names and values."""

import math
import re
from collections.abc import Callable
from typing import Any

from rlft.arguments.turns import GYM_REWARD
from rlft.rewards.answers import CHECK_SECONDS, AnswerChecker
from rlft.rewards.judge import Judge
from rlft.rewards.orm import ORM, orms

_PLUGINS_CHECKER = AnswerChecker()  # an environment may build an Accuracy for every episode


def _length(ids: list) -> int:
    """After several turns, the token ids come as one list per reply."""
    return sum(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)


class Accuracy(ORM):
    """1 if the final answer equals the gold one, else 0. No score where the row has no gold answer."""

    def __init__(self, args: Any = None) -> None:
        super().__init__(args)
        seconds = min(CHECK_SECONDS, getattr(args, "reward_timeout", CHECK_SECONDS))
        self._checker = AnswerChecker(getattr(args, "reward_workers", None), seconds) if args else _PLUGINS_CHECKER

    def __call__(
        self, completions: list[str], solution: list[Any], report: Callable | None = None, **kwargs: Any
    ) -> list[float | None]:
        scores = self._checker(completions, solution, kwargs.get("is_truncated"))
        if report:
            report("took too long to check, and scored 0", self._checker.given_up)
            report("had no gold answer, and got no score", [i for i, score in enumerate(scores) if score is None])
        return scores

    def close(self) -> None:
        self._checker.close()


class Cosine(Accuracy):
    """Accuracy scaled by length: short right answers earn most, and short wrong ones least (arXiv 2502.03373)."""

    def __call__(  # type: ignore[override]
        self, completions: list[str], solution: list[Any], response_token_ids: list[list], **kwargs: Any
    ) -> list[float | None]:
        scores = super().__call__(completions, solution, **kwargs)
        return [
            None if correct is None else self._value(bool(correct), _length(ids))
            for correct, ids in zip(scores, response_token_ids, strict=True)
        ]

    def _value(self, correct: bool, length: int) -> float:
        args = self.args
        shortest = args.cosine_min_len_value_correct if correct else args.cosine_min_len_value_wrong
        longest = args.cosine_max_len_value_correct if correct else args.cosine_max_len_value_wrong
        progress = min(1.0, length / (args.cosine_max_len or args.max_completion_length))
        return shortest + (longest - shortest) * (1 - math.cos(math.pi * progress)) / 2


class Format(ORM):
    """1 if the whole text is a <think> block and then an <answer> block."""

    def __call__(self, completions: list[str], **kwargs: Any) -> list[float]:
        return [
            float(text.startswith("<think>") and text.endswith("</answer>") and bool(_THEN_ANSWER.search(text)))
            for text in completions
        ]


_THEN_ANSWER = re.compile(r"</think>\s*<answer>")


class Repetition(ORM):
    """A penalty in proportion to the share of word n-grams that are repeats."""

    def __call__(self, completions: list[str], **kwargs: Any) -> list[float]:
        return [self._penalty(text.lower().split()) for text in completions]

    def _penalty(self, words: list[str]) -> float:
        size = self.args.repetition_n_grams
        grams = [tuple(words[i : i + size]) for i in range(len(words) - size + 1)]
        return self.args.repetition_max_penalty * (1 - len(set(grams)) / len(grams)) if grams else 0.0


class SoftOverlong(ORM):
    """A penalty that falls from 0 to -1 over the last tokens before the limit (DAPO, arXiv 2503.14476)."""

    def __call__(self, completions: list[str], response_token_ids: list[list], **kwargs: Any) -> list[float]:
        ramp = self.args.soft_cache_length
        free = (self.args.soft_max_length or self.args.max_completion_length) - ramp
        return [min(0.0, (free - _length(ids)) / ramp) for ids in response_token_ids]


class GymReward(ORM):
    """The sum of an environment's rewards over an episode."""

    def __call__(self, completions: list[str], rollout_infos: list[dict], report: Callable, **kwargs: Any) -> list:
        scores = [infos.get("total_reward") for infos in rollout_infos]
        played = [i for i, infos in enumerate(rollout_infos) if infos]  # a dry run's made-up replies have no infos
        report("had no total_reward in rollout_infos, and got no score", [i for i in played if scores[i] is None])
        return scores


BUILT_IN: dict[str, type] = {
    "accuracy": Accuracy,
    "format": Format,
    "cosine": Cosine,
    "repetition": Repetition,
    "soft_overlong": SoftOverlong,
    "judge": Judge,
    GYM_REWARD: GymReward,
}
orms.update(BUILT_IN)

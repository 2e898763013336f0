"""How completions are scored."""

from collections.abc import Callable, Iterator
from pathlib import Path

from rlft.arguments.fields import Arguments, option

# The built-in reward that reads the options with each prefix.
_READERS = {"cosine_": "cosine", "repetition_": "repetition", "soft_": "soft_overlong", "judge_": "judge"}


class RewardArguments(Arguments):
    """Rewards"""

    reward_funcs: tuple[str | Callable, ...] = option(
        (),
        "accuracy, format, cosine, repetition, soft_overlong, judge, a name from a plugin, "
        "or a function as module.name or file.py:name.",
    )
    reward_model: tuple[str, ...] = option((), "Sequence classifiers whose first logit is a reward.")
    reward_weights: tuple[float, ...] = option((), "One weight per reward: functions, then models. Default: all 1.")
    external_plugins: tuple[str, ...] = option((), "Python files to import, which register rewards or objectives.")
    reward_timeout: float = option(
        300.0, "Seconds that a reward may take for one batch before it is stopped.", above=0, at_most=86_400
    )
    reward_workers: int | None = option(
        None,
        "Processes per reward, which share out the groups; 0 runs your rewards inside the trainer. "
        "Default: 1 for your rewards, and up to 8 for the maths checker.",
        at_least=0,
        at_most=256,
    )
    cosine_min_len_value_correct: float = option(1.0, "cosine: value of the shortest correct completion.")
    cosine_max_len_value_correct: float = option(0.5, "cosine: value of the longest correct completion.")
    cosine_min_len_value_wrong: float = option(-0.5, "cosine: value of the shortest wrong completion.")
    cosine_max_len_value_wrong: float = option(0.0, "cosine: value of the longest wrong completion.")
    cosine_max_len: int | None = option(
        None, "cosine: the length that counts as longest. Default: max_completion_length.", at_least=1
    )
    repetition_n_grams: int = option(3, "repetition: words per n-gram.", at_least=1)
    repetition_max_penalty: float = option(-1.0, "repetition: value when every n-gram is a repeat.", at_most=0)
    soft_max_length: int | None = option(
        None, "soft_overlong: the length at which the penalty is -1. Default: max_completion_length.", at_least=1
    )
    soft_cache_length: int | None = option(
        None, "soft_overlong: the penalty begins this many tokens before that length.", at_least=1
    )
    judge_base_url: str | None = option(None, "judge: an OpenAI-compatible URL, such as http://127.0.0.1:8000/v1.")
    judge_model: str | None = option(None, "judge: the model to ask. Default: the first that the server lists.")
    judge_api_key: str | None = option(None, "judge: the server's key. Default: $RLFT_JUDGE_API_KEY.", secret=True)
    judge_prompt: str | None = option(
        None, "judge: what to grade, as text or a .txt or .md file. Default: correctness and helpfulness.", file=True
    )
    judge_concurrency: int = option(16, "judge: the most requests in flight.", at_least=1, at_most=1024)

    def problems(self) -> Iterator[str]:
        count = len(self.reward_funcs) + len(self.reward_model)
        if self.reward_weights and len(self.reward_weights) != count:
            yield (
                f"--reward_weights has {len(self.reward_weights)} values for {count} rewards. "
                "Give one per entry of --reward_funcs, then one per --reward_model, then one for any environment."
            )
        for path in self.external_plugins:
            if not Path(path).expanduser().is_file():
                yield f"--external_plugins {path}: no such file."
        if "soft_overlong" in self.reward_funcs and self.soft_cache_length is None:
            yield "The soft_overlong reward needs --soft_cache_length: the number of tokens over which it falls to -1."
        if "judge" in self.reward_funcs and not (self.judge_base_url or "").startswith(("http://", "https://")):
            yield "The judge reward needs --judge_base_url, such as http://127.0.0.1:8000/v1."
        for prefix, reward in _READERS.items():
            if not self.external_plugins and reward not in self.reward_funcs:  # a plugin may read any option
                for name in self.changed(prefix):
                    yield f"--{name} has no effect unless --reward_funcs includes {reward}."

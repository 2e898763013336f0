"""The options of `rlft infer`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from rlft.arguments.data import DataArguments
from rlft.arguments.fields import Arguments, option
from rlft.arguments.grpo import SamplingArguments
from rlft.arguments.model import ModelArguments
from rlft.arguments.reward import RewardArguments
from rlft.arguments.turns import TurnArguments


class PlayArguments(TurnArguments):
    """Tools and turns"""

    loss_scale: ClassVar[str] = "default"  # type: ignore[misc, assignment]  # no option, since nothing is trained


class ReplyArguments(SamplingArguments):
    """Sampling"""

    temperature: float | None = option(  # type: ignore[assignment]
        None, "Temperature; 0 is greedy. Default: 0 for one sample, else 0.9.", at_least=0
    )
    num_samples: int = option(
        1, "Replies per prompt, from which pass@k is estimated.", at_least=1, at_most=4096, aliases=("num_generations",)
    )
    seed: int = option(42, "Seed of the sampling.", at_least=0)

    def resolved(self) -> Self:
        default = 0.0 if self.num_samples == 1 else SamplingArguments.temperature
        return replace(self, temperature=default if self.temperature is None else self.temperature)

    def problems(self) -> Iterator[str]:
        if self.num_samples > 1 and self.temperature == 0:
            yield f"--num_samples {self.num_samples} at --temperature 0 would repeat one reply. Raise the temperature."


class InferArguments(Arguments):
    """Inference"""

    load_data_args: bool = option(
        False, "Repeat the checkpoint's evaluation: its held-out rows and sampling, and its rewards, tools and plugins."
    )
    result_path: str | None = option(None, "A new JSONL file for every reply and its scores.")
    pass_threshold: float = option(1.0, "For pass@k, a reply passes if its first reward is at least this.")
    max_batch_size: int | None = option(
        None,
        "About this many replies are sampled and scored at a time. Default: 256, or the run's with load_data_args.",
        at_least=1,
    )

    model: ModelArguments
    sampling: ReplyArguments
    data: DataArguments
    reward: RewardArguments
    turns: PlayArguments

    def resolved(self) -> Self:
        return replace(
            self,
            data=replace(self.data, max_length=self.data.max_length or self.turns.default_max_length(self.sampling)),
            reward=replace(self.reward, reward_funcs=self.turns.with_gym_reward(self.reward.reward_funcs)),
        )

    @property
    def is_chat(self) -> bool:
        return not (self.data.dataset or self.data.val_dataset)

    def problems(self) -> Iterator[str]:
        needs_data = self.reward.reward_funcs or self.reward.reward_model or self.result_path or self.load_data_args
        if self.is_chat and (needs_data or self.turns.enabled or self.sampling.num_samples > 1):
            yield "Rewards, tools, a result file and several samples need prompts to answer. Give --val_dataset."
        if self.result_path and Path(self.result_path).expanduser().exists():
            yield f"--result_path {self.result_path} exists. Choose another name, or delete it."

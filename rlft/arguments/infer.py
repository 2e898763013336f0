"""The options of `rlft infer`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlft.arguments.checkpoint import PROMPTING, recover
from rlft.arguments.data import DataArguments
from rlft.arguments.fields import Group, option, options_of
from rlft.arguments.grpo import SamplingArguments
from rlft.arguments.model import ModelArguments
from rlft.arguments.reward import RewardArguments
from rlft.arguments.values import read_value

_QUANTISATION = ("quant_method", "quant_bits", "bnb_4bit_quant_type")


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class InferArguments(Group):
    """Inference"""

    load_data_args: bool = option(False, "Score the checkpoint's own held-out data, with its rewards and plugins.")
    result_path: str | None = option(None, "A new JSONL file for every reply and its scores.")
    pass_threshold: float = option(1.0, "For pass@k, a reply passes if its first reward is at least this.")
    max_batch_size: int = option(256, "About this many replies are sampled and scored at a time.", at_least=1)

    model: ModelArguments
    sampling: ReplyArguments
    data: DataArguments
    reward: RewardArguments

    @classmethod
    def recovered(cls, written: dict[str, Any]) -> dict[str, Any]:
        names = [*PROMPTING, "max_completion_length"]
        declared = options_of(cls)  # type: ignore[arg-type]
        try:
            with_data = read_value(declared["load_data_args"], written.get("load_data_args", False))
        except ValueError:  # reported with the other mistakes
            with_data = False
        if with_data:
            names += [name for name, found in declared.items() if found.path in (("data",), ("reward",))]
        # What the user chose replaces the checkpoint's choice whole.
        replaced = (
            {"dataset", "val_dataset", "split_dataset_ratio"} if {"dataset", "val_dataset"} & set(written) else ()
        )
        weights = ("reward_weights",) if "reward_funcs" in written else ()
        options = recover(written, [name for name in names if name not in (*replaced, *weights)])
        return recover(options, _QUANTISATION) if options.get("adapters") else options

    @property
    def is_chat(self) -> bool:
        return not (self.data.dataset or self.data.val_dataset)

    def problems(self) -> Iterator[str]:
        needs_data = self.reward.reward_funcs or self.reward.reward_model or self.result_path or self.load_data_args
        if self.is_chat and (needs_data or self.sampling.num_samples > 1):
            yield "Rewards, a result file and several samples need prompts to answer. Give --val_dataset."
        if self.result_path and Path(self.result_path).expanduser().exists():
            yield f"--result_path {self.result_path} exists. Choose another name, or delete it."

"""The cheap part of a training job: everything that can fail before the weights are loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlft.arguments.rlhf import RLHFArguments, check_loss_type
from rlft.data import PromptSet, load_prompts
from rlft.model.loading import find_device, load_config, load_tokenizer
from rlft.pipelines.prompting import context_length, room_for_prompt
from rlft.plugins import load_plugins
from rlft.rewards import Rewards
from rlft.trainer.dashboards import check_dashboards
from rlft.trainer.schedule import Schedule


@dataclass(frozen=True)
class Prepared:
    args: RLHFArguments
    device: torch.device
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    max_prompt_length: int
    prompts: PromptSet
    held_out: PromptSet | None
    rewards: Rewards
    schedule: Schedule


@contextmanager
def prepare(args: RLHFArguments) -> Iterator[Prepared]:
    load_plugins(args.reward.external_plugins)
    check_loss_type(args)
    check_dashboards(args.output)
    device, config, tokenizer = find_device(), load_config(args.model), load_tokenizer(args.model)
    limit = _max_prompt_length(args, config)
    prompts, held_out = load_prompts(args.data, tokenizer, limit)
    schedule = Schedule(args, len(prompts))
    with closing(Rewards(args, tokenizer, device)) as rewards:
        for part in filter(None, (prompts, held_out)):
            rewards.check(part)
        yield Prepared(args, device, config, tokenizer, limit, prompts, held_out, rewards, schedule)


def _max_prompt_length(args: RLHFArguments, config: PreTrainedConfig) -> int:
    context, engine_limit = context_length(config), args.engine.vllm_max_model_len
    if args.engine.mode == "colocate" and engine_limit and engine_limit < context:
        return room_for_prompt(engine_limit, args.sampling, args.data, "--vllm_max_model_len")
    return room_for_prompt(context, args.sampling, args.data)

"""What training and inference share about prompting a model."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlft.arguments.data import DataArguments
from rlft.arguments.grpo import SamplingArguments
from rlft.arguments.model import ModelArguments
from rlft.data.template import Template
from rlft.engines.engine import Sampling
from rlft.errors import UserError
from rlft.model.loading import stop_token_ids
from rlft.turns.harness import Harness, OneTurn
from rlft.turns.turns import Turns

UNSTATED_CONTEXT = 32768  # for models without positions, whose configs give no limit


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or UNSTATED_CONTEXT


def room_for_prompt(
    context: int, sampling: SamplingArguments, data: DataArguments, source: str = "The model's context"
) -> int:
    room = context - sampling.max_completion_length
    if room < 1:
        raise UserError(
            f"{source} is {context} tokens, which leaves no room for a prompt beside "
            f"--max_completion_length {sampling.max_completion_length}. Lower that."
        )
    return min(room, data.max_length or room)


def sampling_of(options: SamplingArguments, model: ModelArguments, tokenizer: PreTrainedTokenizerBase) -> Sampling:
    return Sampling(
        max_tokens=options.max_completion_length,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=max(options.top_k, 0),
        stop_token_ids=stop_token_ids(model, tokenizer),
        stop_words=options.stop_words,
    )


def harness_of(args: Any, template: Template, max_prompt_length: int) -> Harness:
    """`args` is the job of `rlhf` or of `infer`."""
    if not args.turns.enabled:
        return OneTurn(template.tokenizer)
    stops = stop_token_ids(args.model, template.tokenizer)
    return Turns(args, template, stops, max_prompt_length + args.sampling.max_completion_length)

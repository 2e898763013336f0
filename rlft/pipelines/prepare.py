"""The cheap part of a training job: everything that can fail before the weights are loaded."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlft.arguments.model import ModelArguments
from rlft.arguments.parsing import refuse
from rlft.arguments.rlhf import RLHFArguments, check_loss_type, teacher_prompt_problems
from rlft.backends.transformers.reference import reference_source
from rlft.backends.transformers.teacher import teacher_source
from rlft.checkpoints.resuming import resume_source
from rlft.data import PromptSet, load_prompts
from rlft.data.split import Past
from rlft.data.teaching import Replies, load_taught_prompts
from rlft.errors import UserError
from rlft.files import read_json
from rlft.model.loading import find_device, load_config, load_tokenizer, stop_token_ids
from rlft.pipelines.held_out import check_unrecorded, past_of
from rlft.pipelines.prompting import context_length, harness_of, room_for_prompt
from rlft.plugins import load_plugins
from rlft.rewards import Rewards
from rlft.run.checkpoint import Course
from rlft.run.dashboards import check_dashboards
from rlft.run.sameness import check_source, prompts_digest
from rlft.run.schedule import OnlineSchedule
from rlft.turns.harness import Harness
from rlft.turns.toolbox import with_tools

logger = logging.getLogger(__name__)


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
    course: Course
    has_teacher: bool
    harness: Harness


@contextmanager
def prepare(args: RLHFArguments) -> Iterator[Prepared]:
    load_plugins(args.reward.external_plugins)
    check_loss_type(args)
    check_dashboards(args.output)
    device, config, tokenizer = find_device(), load_config(args.model), load_tokenizer(args.model)
    limit = _max_prompt_length(args, config)
    for flag, reader in ("--teacher_model", teacher_source(args)), ("--ref_model", reference_source(args)):
        if reader:
            context = context_length(_check_reader(flag, reader, config, tokenizer))
            limit = min(limit, room_for_prompt(context, args.sampling, args.data, f"The context of {flag}"))
    source = resume_source(args)
    past = past_of(args.data, args.model, tokenizer, source)
    prompts, held_out, has_teacher = _load_data(args, tokenizer, limit, past)
    schedule = OnlineSchedule(args, len(prompts))
    _check_vocabulary(prompts, config)
    digest = prompts_digest(prompts, args.data, args.batch.prompts_per_rollout)
    if source:
        check_source(source, schedule, digest)
        check_unrecorded(args.data, source, past, digest)
    rewards = Rewards(args, tokenizer, device, schedule.steps_per_epoch)
    with closing(rewards), closing(harness_of(args, prompts.template, limit)) as harness:
        for part in filter(None, (prompts, held_out)):
            rewards.check(part)
        parts = limit, prompts, held_out, rewards, Course(digest, prompts.split, schedule, source), has_teacher, harness
        yield Prepared(args, device, config, tokenizer, *parts)


def _check_reader(
    flag: str, source: ModelArguments, student: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """A teacher or a reference reads the student's token ids, so they must mean the same to it. Returns its config."""
    if base := read_json(Path(source.model, "adapter_config.json")).get("base_model_name_or_path"):
        raise UserError(
            f"{flag} is a LoRA adapter. Give {flag} {base} {flag.replace('model', 'adapters')} {source.model}"
        )
    config = load_config(source)
    own, other = (each.get_text_config().vocab_size for each in (student, config))
    theirs = load_tokenizer(source).get_vocab()
    strange = {token for token, index in tokenizer.get_vocab().items() if theirs.get(token) != index}
    if ordinary := strange - tokenizer.get_added_vocab().keys():
        raise UserError(
            f"{flag} {source.model!r} has another tokenizer: {len(ordinary):,} of the student's tokens have "
            "other ids or none. Choose a model of the student's family."
        )
    if other < own:
        raise UserError(
            f"{flag} {source.model!r} has {other:,} rows in its vocabulary and the student {own:,}, so it "
            "could not read all that the student may sample. Choose a model with at least as many."
        )
    if strange:
        logger.warning("%s has other ids, or none, for the special tokens %.200s.", flag, " ".join(sorted(strange)))
    return config


def _load_data(
    args: RLHFArguments, tokenizer: PreTrainedTokenizerBase, limit: int, past: Past
) -> tuple[PromptSet, PromptSet | None, bool]:
    """The prompts, those held out, and whether the run has a teacher."""
    named, is_gkd, data = args.distillation, args.rlhf_type == "gkd", with_tools(args.data, args.turns.tools)
    if not (is_gkd or named.coefficient):
        return *load_prompts(data, tokenizer, limit, past), False
    replies = None
    if is_gkd and named.lmbda < 1:
        replies = Replies(stop_token_ids(args.model, tokenizer), args.sampling.max_completion_length)
    prompts, held_out = load_taught_prompts(data, tokenizer, limit, replies, past)
    if prompts.has_teacher_prompts:
        refuse(list(teacher_prompt_problems(args)))
    elif args.asks_for_teacher and not named.teacher_model:
        raise UserError(
            "The model would be its own teacher on its own prompts, and learn nothing from that. "
            f"Give --teacher_model, or a teacher_prompt column. The columns are {list(prompts.columns)}."
        )
    elif is_gkd and named.teacher_model == args.model.model and named.teacher_adapters == args.model.adapters:
        logger.warning("The student starts out as its teacher, and no row has a teacher_prompt to set them apart.")
    return prompts, held_out, args.asks_for_teacher or prompts.has_teacher_prompts


def _check_vocabulary(prompts: PromptSet, config: PreTrainedConfig) -> None:
    """One prompt shows the template's tokens. A tokenizer may well have more than the model, if none is used."""
    if (token := max(prompts[0].token_ids)) >= (rows := config.get_text_config().vocab_size):
        raise UserError(
            f"The first prompt holds token {token:,}, and the model's vocabulary has {rows:,} rows. "
            "Give the model its own tokenizer, or resize its embeddings."
        )


def _max_prompt_length(args: RLHFArguments, config: PreTrainedConfig) -> int:
    context, engine_limit = context_length(config), args.engine.vllm_max_model_len
    if args.engine.mode == "colocate" and engine_limit and engine_limit < context:
        return room_for_prompt(engine_limit, args.sampling, args.data, "--vllm_max_model_len")
    return room_for_prompt(context, args.sampling, args.data)

"""`--dry_run true`: what a run would see and do, without loading the weights."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from rlft.arguments.model import ModelArguments
from rlft.backends.transformers.teacher import teacher_source
from rlft.console import as_text
from rlft.data import Prompt
from rlft.data.episode import Episode
from rlft.data.sample import Sample
from rlft.errors import UserError
from rlft.model.families import family_of
from rlft.model.loading import choose_dtype, load_config
from rlft.model.lora import make_trainable
from rlft.model.memory import GIB, LOSS_WORKSPACE, ActivationCost, cache_values, free_bytes, optimizer_bytes
from rlft.model.sharding import gathered_bytes
from rlft.pipelines.prepare import Prepared
from rlft.rewards.answers import AnswerChecker, gold_answers
from rlft.rewards.answers.reasoning import ending_of, left_open
from rlft.rewards.shown import TAIL_TOKENS

_MEASURED_ROWS = 1000
_TRIED_ROWS = 4
_SHOWN_CHARS = 2000
_WRONG_REPLY = "I do not know."
_THOUGHT = "<think>Let me see.</think> "


def run(job: Prepared) -> None:
    model = _skeleton(job.args.model, job.config, choose_dtype(job.args.model, job.config, job.device))
    measured = _spread(job.prompts, _MEASURED_ROWS)
    lengths = [len(prompt.token_ids) for prompt in measured]
    is_graded = {"accuracy", "cosine"} & set(job.rewards.names)
    sections = {
        "Prompt": _prompt(job),
        "Data": _data(job, lengths),
        **({"Gold answers": _golds([*measured, *_spread(job.held_out or (), _MEASURED_ROWS)])} if is_graded else {}),
        "Rewards": _rewards(job) if job.rewards.names else ["None: the teacher alone teaches."],
        "Plan": _plan(job),
        "Memory per device, estimated": _memory(job, model, lengths),
    }
    for title, lines in sections.items():
        print(title, flush=True)
        for line in lines:
            print("  " + as_text(line).replace("\n", "\n  "), flush=True)
        print()
    print("The dry run passed. Leave out --dry_run to train.")


def _skeleton(source: ModelArguments, config: PreTrainedConfig, dtype: torch.dtype | None = None) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
    except (ImportError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot build {source.model!r}, a {config.model_type} model, as a causal language model: {cause}\n"
            "Give a decoder-only model, and --trust_remote_code true if it brings its own code."
        ) from error


def _spread(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    return [prompts[i] for i in np.linspace(0, len(prompts) - 1, min(count, len(prompts)), dtype=int)]


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _quoted(job: Prepared, ids: tuple[int, ...]) -> str:
    return "| " + _shortened(job.tokenizer.decode(list(ids)), _SHOWN_CHARS).replace("\n", "\n| ")


def _prompt(job: Prepared) -> Iterator[str]:
    prompt = job.prompts[0]
    yield f"{prompt.source}, as the model sees it ({len(prompt.token_ids)} tokens):"
    yield _quoted(job, prompt.token_ids)
    if prompt.teacher_ids:
        yield f"As the teacher sees it ({len(prompt.teacher_ids)} tokens):"
        yield _quoted(job, prompt.teacher_ids)
    yield "Columns, as rewards get them:"
    for name, value in prompt.columns.items():
        yield f"  {name}: {_shortened(repr(value), 160)}"
    if golds := gold_answers(prompt.reference):
        yield f"Gold answer: {_shortened(' or '.join(repr(gold.text) for gold in golds), 160)}"


def _data(job: Prepared, lengths: list[int]) -> Iterator[str]:
    dropped = job.prompts.dropped + (job.held_out.dropped if job.held_out else 0)
    yield (
        f"{len(job.prompts):,} prompts to train on, {len(job.held_out or ()):,} held out, "
        f"{dropped:,} dropped for having more than {job.max_prompt_length:,} tokens"
    )
    low, middle, high, top = np.percentile(lengths, [0, 50, 95, 100])
    sampled = f" (of {len(lengths):,} evenly spaced rows)" if len(lengths) < len(job.prompts) else ""
    yield f"Prompt tokens{sampled}: min {low:.0f}, median {middle:.0f}, 95% {high:.0f}, max {top:.0f}"


def _golds(prompts: list[Prompt]) -> Iterator[str]:
    """Shows how `accuracy` reads the gold answers, and fails if it would not pay one of them."""
    rows = [(prompt, gold_answers(prompt.reference)) for prompt in prompts if prompt.reference is not None]
    examples = {gold.kind: gold.text for _, golds in reversed(rows) for gold in golds}
    yield f"Of {len(prompts):,} rows, {len(prompts) - len(rows):,} have none. The others are compared as:"
    for kind, count in Counter(gold.kind for _, golds in rows for gold in golds).most_common():
        yield f"{count:7,}  {kind}, such as {_shortened(repr(examples[kind]), 80)}"
    texts, cells = [golds[0].text if golds else "" for _, golds in rows], [prompt.reference for prompt, _ in rows]
    with closing(AnswerChecker()) as check:
        scores = zip(check(texts, cells), check([f"<answer>{text}</answer>" for text in texts], cells), strict=True)
    if unpaid := [prompt for (prompt, _), both in zip(rows, scores, strict=True) if not all(both)]:
        raise UserError(
            f"accuracy would not pay the gold answer of {len(unpaid):,} row(s), even if a reply gave it. The first is "
            f"{unpaid[0].source}: {_shortened(repr(unpaid[0].reference), 160)}. Put the final answer alone in that "
            "column or in \\boxed{}, or grade with `judge` or a function of your own."
        )


def _episode(job: Prepared, prompt: Prompt, text: str) -> Episode:
    """As training would make it: reasoning that the template opens is ended."""
    if ending := ending_of(left_open(job.tokenizer.decode(list(prompt.token_ids[-TAIL_TOKENS:])))):
        text = f"Let me see.{ending} {text.removeprefix(_THOUGHT)}"
    ids = job.tokenizer.encode(text, add_special_tokens=False)
    episode = Episode(samples=[Sample.of(prompt.prefix, ids)], prompt=prompt, text=text)
    if job.args.turns.enabled:
        episode.replies, episode.reply_ids = [{"role": "assistant", "content": text}], [ids]
    return episode


def _made_up_replies(prompt: Prompt) -> dict[str, str]:
    golds = gold_answers(prompt.reference)
    if not golds:
        return {"the question again": prompt.messages[-1]["content"], "a wrong reply": _WRONG_REPLY}
    return {
        "the gold answer": golds[0].text,
        "the same in tags": f"{_THOUGHT}<answer>{golds[0].text}</answer>",
        "the same in a box": f"The answer is \\boxed{{{golds[0].text}}}",
        "a wrong reply": _WRONG_REPLY,
    }


def _rewards(job: Prepared) -> Iterator[str]:
    trials = [(p, *reply) for p in _spread(job.prompts, _TRIED_ROWS) for reply in _made_up_replies(p).items()]
    samples = [_episode(job, prompt, text) for prompt, _, text in trials]
    start = time.monotonic()
    scores = job.rewards.score(samples, 0, job.course.schedule.total_steps)
    yield f"{len(samples)} made-up replies to real rows, scored in {time.monotonic() - start:.2f} s:"
    table = [
        ["row", "reply", *job.rewards.names],
        ["", "(weight)", *(f"({weight:g})" for weight in job.rewards.weights)],
        *(
            [prompt.source.rpartition("/")[2], kind, *("none" if score is None else f"{score:.3g}" for score in row)]
            for (prompt, kind, _), row in zip(trials, scores, strict=True)
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()
    functions = len(job.args.reward.reward_funcs)
    for name, column in zip(job.rewards.names[:functions], zip(*scores, strict=True), strict=False):
        if len(set(column)) == 1:
            yield f"{name} gave all of these the same value. It only teaches if real replies get different ones."
        elif rows := _rows_without_signal([prompt for prompt, _, _ in trials], column):
            yield f"{name} paid no form of the gold answer more than a wrong reply on {', '.join(rows)}."
    if job.args.reward.reward_model:
        yield "Reward models are not loaded in a dry run."


def _rows_without_signal(prompts: list[Prompt], scores: Sequence[float | None]) -> list[str]:
    """The wrong reply is each row's last."""
    by_row: dict[str, list[float]] = {}
    for prompt, score in zip(prompts, scores, strict=True):
        if prompt.reference is not None:
            by_row.setdefault(prompt.source.rpartition("/")[2], []).append(score or 0.0)
    return [row for row, own in by_row.items() if max(own) == own[-1]]


def _plan(job: Prepared) -> Iterator[str]:
    args, batch, schedule = job.args, job.args.batch, job.course.schedule
    group = args.grpo.num_generations
    yield (
        f"A step trains on {batch.step_rows / group:g} prompt(s) x {group} = {batch.step_rows} completions: "
        f"{batch.device_rows} per device x {batch.world_size} device(s) x {batch.accumulation} micro-batch(es)"
    )
    yield (
        f"A rollout samples {batch.prompts_per_rollout} prompt(s) x {group} = {batch.rollout_rows} completions of up "
        f"to {args.sampling.max_completion_length:,} tokens, each trained on {args.grpo.num_iterations} time(s)"
    )
    yield f"{schedule.total_steps:,} steps, which is {schedule.total_steps / schedule.steps_per_epoch:.3g} epoch(s)"


def _memory(job: Prepared, model: PreTrainedModel, lengths: list[int]) -> Iterator[str]:
    args, config = job.args, job.config.get_text_config()
    dtype = choose_dtype(args.model, job.config, job.device)
    with torch.device("meta"):
        total, family = model.num_parameters(), family_of(model)
        embeddings = {
            p for layer in (model.get_input_embeddings(), model.get_output_embeddings()) for p in layer.parameters()
        }
        quantised = total - sum(p.numel() for p in embeddings) if args.model.quant_method else 0
        model = make_trainable(model.requires_grad_(False), args.tuner, seed=0)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    weights = (total - quantised) * dtype.itemsize + quantised * args.model.quant_bits / 8
    is_full = args.tuner.tuner_type == "full"
    longest = (job.max_prompt_length if args.turns.enabled else max(lengths)) + args.sampling.max_completion_length
    cost = ActivationCost.of(family, dtype, fused=job.device.type == "cuda")
    least = cost.offloaded if job.device.type == "cuda" else cost.checkpointed
    state = {
        f"{total:,} weights in {str(dtype).removeprefix('torch.')}": weights,
        f"gradients and optimizer for {trained:,} of them": optimizer_bytes(trained, dtype),
        "a reference model": weights if args.needs_reference and (is_full or args.grpo.ref_model) else 0,
        "the teacher": _teacher_weights(job) * dtype.itemsize,
    }
    layout = args.layout
    if layout.sharded:
        state = {f"a rank's slice of {name}": size / args.batch.world_size for name, size in state.items()}
    if layout.offload:
        yield f"{sum(state.values()) / GIB:7.2f} GiB  of host memory for each rank: its slices of weights and optimizer"
    parts = ({} if layout.offload else state) | {
        "the layers that FSDP2 has gathered": gathered_bytes(model, layout),
        f"activations of one row of {longest:,} tokens, recomputed": longest * least,
        "the loss's workspace": min(LOSS_WORKSPACE, longest * config.vocab_size * 8),
        "vLLM's copy of the weights": weights if args.engine.mode == "colocate" else 0,
    }
    for name, size in [*parts.items(), ("at least, in all", sum(parts.values()))]:
        if size:
            yield f"{size / GIB:7.2f} GiB  {name}"
    if args.engine.mode != "server":
        cache = math.ceil(args.batch.rollout_rows / args.batch.world_size) * longest * cache_values(config)
        yield f"{cache * dtype.itemsize / GIB:7.2f} GiB  more to sample a whole rollout at once; less is slower"
    if job.device.type == "cuda":
        yield f"{free_bytes(job.device) / GIB:7.2f} GiB  free on {torch.cuda.get_device_name(job.device)}"


def _teacher_weights(job: Prepared) -> int:
    source = teacher_source(job.args)
    return _skeleton(source, load_config(source)).num_parameters() if source else 0

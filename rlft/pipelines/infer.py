"""`rlft infer`: chat with a model, or answer a dataset and score the replies."""

import json
import logging
import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from rlft.arguments.infer import InferArguments
from rlft.checkpoints.saved import MANIFEST
from rlft.console import as_text, log_to_terminal
from rlft.data import Prompt, PromptSet, load_prompts
from rlft.data.episode import Episode, groups_of
from rlft.data.layouts import BadRow, read_chat
from rlft.data.split import NO_PAST
from rlft.data.template import Template
from rlft.engines.embedded import EmbeddedEngine
from rlft.errors import UserError
from rlft.files import read_json
from rlft.model.loading import find_device, load_config, load_model, load_tokenizer
from rlft.pipelines.held_out import folder_of, past_of, replayed
from rlft.pipelines.prompting import context_length, harness_of, room_for_prompt, sampling_of
from rlft.rewards import Rewards
from rlft.runtime.mesh import Mesh
from rlft.trainer.collector import PROMPTS_PER_ROLLOUT, Collector
from rlft.trainer.metrics import episode_metrics, scores_of, totals_of
from rlft.turns.toolbox import with_tools

logger = logging.getLogger(__name__)

_REPLIES_PER_ROLLOUT = 256
_PER_REPLY = ("completions/mean_length", "completions/clipped_ratio", "num_turns", "tools/call_frequency")


def run(args: InferArguments) -> dict[str, float] | None:
    """Returns a dataset's scores, as printed."""
    log_to_terminal()
    tokenizer = load_tokenizer(args.model)
    limit = room_for_prompt(context_length(load_config(args.model)), args.sampling, args.data)
    place = read_json(folder_of(args.model) / MANIFEST) if args.load_data_args else {}  # in the run, which rewards see
    with closing(Rewards(args, tokenizer, find_device(), place.get("steps_per_epoch"))) as rewards:
        if not args.is_chat:
            return _score_dataset(args, tokenizer, rewards, limit, place)
        template = Template(args.data, tokenizer)
        with _collector(args, template, limit, rewards) as collector, suppress(KeyboardInterrupt):
            _chat(collector, template, limit, args.sampling.seed)
    return None


@contextmanager
def _collector(
    args: InferArguments, template: Template, limit: int, rewards: Rewards, total_steps: int = 1
) -> Iterator[Collector]:
    """The trainer's own, on one device."""
    tokenizer, mesh = template.tokenizer, Mesh(find_device())
    with closing(harness_of(args, template, limit)) as harness:
        engine = EmbeddedEngine(load_model(args.model, mesh.device), tokenizer, mesh)
        sampling = sampling_of(args.sampling, args.model, tokenizer)
        with closing(engine), closing(Collector(engine, harness, sampling, rewards, total_steps)) as collector:
            yield collector


def _chat(collector: Collector, template: Template, limit: int, seed: int) -> None:
    history: list[dict[str, Any]] = []
    for number, line in enumerate(_typed_lines()):
        if line == "clear":
            history = []
            continue
        try:
            chat = read_chat({"messages": [*history, {"role": "user", "content": line}]}, template.system)
            token_ids = template.encode(chat)
        except BadRow as error:
            raise UserError(f"Cannot prompt the model: {error}.") from None
        if len(token_ids) > limit:
            logger.warning("The chat has %d tokens, and %d fit. Type clear to start again.", len(token_ids), limit)
            continue
        prompt = Prompt(token_ids, chat.messages, {}, "chat")
        [episode] = collector.finish(collector.start(collector.episodes([prompt], 1, number, f"{seed}/chat"), 0))
        print(as_text(episode.text), flush=True)
        if episode.finish_reason == "length":
            logger.warning("The reply was cut at --max_new_tokens.")
        history = [*chat.messages, {"role": "assistant", "content": episode.text}]


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives input() line editing)

        logger.info("Type a message. `clear` forgets the conversation, and `exit` or Ctrl-D ends it.")
    with suppress(EOFError):
        while (line := input("<<< " if interactive else "").strip()) not in ("exit", "quit"):
            if line:
                yield line


def _score_dataset(
    args: InferArguments, tokenizer: Any, rewards: Rewards, limit: int, place: dict[str, Any]
) -> dict[str, float]:
    prompts, size = _prompts(args, tokenizer, limit), args.sampling.num_samples
    rewards.check(prompts)
    step = place.get("step", 0)
    # In half precision a reply depends a little on its batch.
    replies = args.max_batch_size or (PROMPTS_PER_ROLLOUT * size if args.load_data_args else _REPLIES_PER_ROLLOUT)
    measured: dict[str, array] = defaultdict(lambda: array("d"))
    with ExitStack() as stack:
        total_steps = place.get("total_steps", step or 1)
        collector = stack.enter_context(_collector(args, prompts.template, limit, rewards, total_steps))
        results = stack.enter_context(_create(args.result_path)) if args.result_path else None
        progress = stack.enter_context(tqdm(total=len(prompts), unit=" prompts", disable=None))
        for rollout in collector.held_out(prompts, size, args.sampling.seed, step, max(1, replies // size)):
            for group in groups_of(rollout.episodes):
                for name, values in _measures(group, rewards, args.pass_threshold):
                    measured[name].extend(filterfalse(math.isnan, values))
                if results or not rewards.names:  # without rewards or a file, the replies are the result
                    _write(results or sys.stdout, group, rewards.names)
                progress.update()
    summary = {"prompts": len(prompts)} | {name: fmean(values) for name, values in measured.items() if values}
    width = max(map(len, summary))
    lines = [f"{name:<{width}}  {value:.6g}" for name, value in summary.items()]
    print(as_text("\n".join(lines)), file=sys.stdout if results or rewards.names else sys.stderr)
    return summary


def _prompts(args: InferArguments, tokenizer: Any, limit: int) -> PromptSet:
    data = with_tools(args.data, args.turns.tools)
    past = replayed(data, args.model, tokenizer) if args.load_data_args else past_of(data, args.model, tokenizer, None)
    if data.val_dataset and not data.columns:  # which may rename a column that only the training rows have
        data = replace(data, dataset=())
    # Rows that the user names are all answered, on whichever side the checkpoint had them.
    keeps_sides = past.is_binding if data.val_dataset else data.split_dataset_ratio
    whole, held_out = load_prompts(data, tokenizer, limit, past if keeps_sides else NO_PAST)
    keys = whole.split.scored if held_out else whole.split.trained
    if not keeps_sides and past.split and (seen := np.isin(keys, past.split.trained).sum()):
        logger.warning("%d of these prompts are not held out: the checkpoint's run was given them to train on.", seen)
    return held_out or whole


def _create(name: str) -> IO[str]:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot create --result_path {name}: {error.strerror}.") from None


def _write(file: IO[str], group: list[Episode], reward_names: list[str]) -> None:
    for episode in group:
        record = {
            "source": episode.prompt.source,
            "messages": [*episode.prompt.messages, *(episode.replies or ())[:-1]],
            "response": episode.text,
            "reference": episode.prompt.reference,
            "rewards": dict(zip(reward_names, episode.scores, strict=True)),
            "finish_reason": episode.finish_reason,
        }
        print(json.dumps(record, ensure_ascii=file.isatty(), default=str), file=file)
    file.flush()


def pass_at(k: int, passed: int, samples: int) -> float:
    """The unbiased estimate that one of k replies passes (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _measures(group: list[Episode], rewards: Rewards, pass_threshold: float) -> Iterator[tuple[str, Iterable[float]]]:
    """A group's part in each mean over the dataset. NaN, such as a reply without a score, stays out of them."""
    metrics = episode_metrics(group, rewards)
    yield from ((name, [metrics[name]]) for name in _PER_REPLY if name in metrics)  # groups are of one size
    if not rewards.names:
        return
    columns, size = scores_of(group).T.tolist(), len(group)
    yield "reward", totals_of(group, rewards).tolist()
    yield from ((f"rewards/{name}/mean", scores) for name, scores in zip(rewards.names, columns, strict=True))
    passes = [score >= pass_threshold for score in columns[0] if not math.isnan(score)]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        if k <= len(passes):
            yield f"pass@{k}", [pass_at(k, sum(passes), len(passes))]

"""`rlft infer`: chat with a model, or answer a dataset and score the replies."""

import json
import logging
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from rlft.arguments.infer import InferArguments
from rlft.console import as_text, log_to_terminal
from rlft.data import Prompt, PromptSet, load_prompts
from rlft.data.layouts import BadRow, read_chat
from rlft.data.template import Template
from rlft.errors import UserError
from rlft.model.loading import find_device, load_config, load_model, load_tokenizer
from rlft.pipelines.prompting import context_length, room_for_prompt, sampling_of
from rlft.rewards import Rewards, Sample
from rlft.rollout.embedded import EmbeddedEngine
from rlft.rollout.engine import Request
from rlft.trainer.sampler import reply_texts, sample_seed

logger = logging.getLogger(__name__)


class _Replier:
    def __init__(self, args: InferArguments, tokenizer: Any) -> None:
        self._tokenizer, self._options = tokenizer, args.sampling
        self._sampling = sampling_of(args.sampling, args.model, tokenizer)
        self._engine = EmbeddedEngine(load_model(args.model, find_device()), tokenizer)
        self._engine.sync_weights()
        self._answered = 0

    def __call__(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """`num_samples` replies to each prompt. They do not depend on how the prompts are batched."""
        repeated = [prompt for prompt in prompts for _ in range(self._options.num_samples)]
        requests = [
            Request(prompt.token_ids, sample_seed(f"{self._options.seed}/{number}"))
            for number, prompt in enumerate(repeated, self._answered)
        ]
        self._answered += len(requests)
        replies = self._engine.generate(requests, self._sampling)
        texts = reply_texts(replies, self._tokenizer, self._sampling)
        return [
            Sample(prompt, reply.token_ids, text, reply.finish_reason)
            for prompt, reply, text in zip(repeated, replies, texts, strict=True)
        ]

    def close(self) -> None:
        self._engine.close()


def run(args: InferArguments) -> dict[str, float] | None:
    """Returns a dataset's scores, as printed."""
    log_to_terminal()
    tokenizer = load_tokenizer(args.model)
    limit = room_for_prompt(context_length(load_config(args.model)), args.sampling, args.data)
    if not args.is_chat:
        return _score_dataset(args, tokenizer, limit)
    with closing(_Replier(args, tokenizer)) as reply, suppress(KeyboardInterrupt):
        _chat(reply, Template(args.data, tokenizer), limit)
    return None


def _chat(reply: _Replier, template: Template, limit: int) -> None:
    history: list[dict[str, Any]] = []
    for line in _typed_lines():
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
        [sample] = reply([Prompt(token_ids, chat.messages, {}, "chat")])
        print(as_text(sample.text), flush=True)
        if sample.finish_reason == "length":
            logger.warning("The reply was cut at --max_new_tokens.")
        history = [*chat.messages, {"role": "assistant", "content": sample.text}]


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives input() line editing)

        logger.info("Type a message. `clear` forgets the conversation, and `exit` or Ctrl-D ends it.")
    with suppress(EOFError):
        while (line := input("<<< " if interactive else "").strip()) not in ("exit", "quit"):
            if line:
                yield line


def _score_dataset(args: InferArguments, tokenizer: Any, limit: int) -> dict[str, float]:
    whole, held_out = load_prompts(args.data, tokenizer, limit)
    prompts = held_out or whole
    with ExitStack() as stack:
        rewards = stack.enter_context(closing(Rewards(args, tokenizer, find_device())))
        rewards.check(prompts)
        reply = stack.enter_context(closing(_Replier(args, tokenizer)))
        results = stack.enter_context(_create(args.result_path)) if args.result_path else None
        tally = _Tally(args, rewards)
        for batch in _batches(prompts, max(1, args.max_batch_size // args.sampling.num_samples)):
            samples = reply(batch)
            scores = rewards.score(samples, 0, 1)
            tally.add(samples, scores)
            if results or not rewards.names:  # without rewards or a file, the replies are the result
                _write(results or sys.stdout, samples, [dict(zip(rewards.names, s, strict=True)) for s in scores])
    summary = tally.summary()
    width = max(map(len, summary))
    lines = [f"{name:<{width}}  {value:.6g}" for name, value in summary.items()]
    print(as_text("\n".join(lines)), file=sys.stdout if results or rewards.names else sys.stderr)
    return summary


def _batches(prompts: PromptSet, size: int) -> Iterator[list[Prompt]]:
    with tqdm(total=len(prompts), unit=" prompts", disable=None) as progress:
        for start in range(0, len(prompts), size):
            yield (batch := prompts[start : start + size])
            progress.update(len(batch))


def _create(name: str) -> IO[str]:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot create --result_path {name}: {error.strerror}.") from None


def _write(file: IO[str], samples: list[Sample], scores: list[dict[str, float | None]]) -> None:
    for sample, own in zip(samples, scores, strict=True):
        record = {
            "source": sample.prompt.source,
            "messages": sample.prompt.messages,
            "response": sample.text,
            "reference": sample.prompt.reference,
            "rewards": own,
            "finish_reason": sample.finish_reason,
        }
        print(json.dumps(record, ensure_ascii=file.isatty(), default=str), file=file)
    file.flush()


def pass_at(k: int, passed: int, samples: int) -> float:
    """The unbiased estimate that one of k replies passes (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class _Tally:
    """Means over the dataset. A reply without a score stays out of them."""

    def __init__(self, args: InferArguments, rewards: Rewards) -> None:
        self._rewards, self._threshold, self._group = rewards, args.pass_threshold, args.sampling.num_samples
        self._ks = sorted({self._group, *(2**power for power in range(self._group.bit_length()))})
        self._values: dict[str, list[float]] = {}
        self._prompts = 0

    def _record(self, name: str, value: float) -> None:
        self._values.setdefault(name, []).append(value)

    def add(self, samples: list[Sample], scores: list[list[float | None]]) -> None:
        self._prompts += len(samples) // self._group
        for sample, row in zip(samples, scores, strict=True):
            self._record("completions/mean_length", len(sample.token_ids))
            self._record("completions/clipped_ratio", sample.finish_reason == "length")
            named = zip(self._rewards.names, self._rewards.weights, row, strict=True)
            scored = [(name, weight, score) for name, weight, score in named if score is not None]
            if scored:
                self._record("reward", sum(weight * score for _, weight, score in scored))
            for name, _, score in scored:
                self._record(f"rewards/{name}/mean", score)
        for start in range(0, len(scores), self._group):
            firsts = [row[0] for row in scores[start : start + self._group] if row and row[0] is not None]
            for k in (k for k in self._ks if k <= len(firsts)):
                self._record(f"pass@{k}", pass_at(k, sum(score >= self._threshold for score in firsts), len(firsts)))

    def summary(self) -> dict[str, float]:
        return {"prompts": self._prompts} | {name: statistics.fmean(values) for name, values in self._values.items()}

"""Real jobs, played on an engine whose replies are scripted."""

import json
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import trl

from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.data.episode import Episode
from rlft.engines.engine import Completion, Engine
from rlft.pipelines.prepare import prepare
from rlft.pipelines.prompting import sampling_of
from rlft.runtime.event_loop import EventLoop
from rlft.runtime.mesh import Mesh
from tests.tiny import make_model, make_tokenizer
from tests.trainer.runs import checksum


def chat_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def save_chat_model(folder, template="qwen3", stops=("<|im_end|>",), special=("<|im_start|>",)):
    """A tiny model with the chat template of a real one."""
    tokenizer = make_tokenizer(chat_template(template))
    tokenizer.add_tokens([*stops, *special], special_tokens=True)
    stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
    make_model(vocab_size=len(tokenizer), eos_token_id=stop_ids, max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def job_options(model, folder, rows, plugin="", **options):
    Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path(folder, "plugin.py").write_text(textwrap.dedent(plugin))
    paths = {
        "dataset": f"{folder}/rows.jsonl",
        "external_plugins": f"{folder}/plugin.py",
        "output_dir": f"{folder}/run",
    }
    fixed = {"model": model, "reward_funcs": [checksum], "num_generations": 2, "report_to": "none", "max_steps": 1}
    return paths | fixed | options


class Scripted(Engine):
    """Gives the replies of the script whose question is in the prompt, in order, and records what it was asked."""

    def __init__(self, tokenizer, scripts, stop):
        super().__init__(Mesh())
        self.tokenizer, self.stop = tokenizer, stop
        self.scripts = {question: iter(replies) for question, replies in scripts.items()}
        self.calls = []

    def step(self, new):
        self.calls.append(new)
        return [(request, self._reply(request, request.sampling.max_tokens)) for request in new]

    def question(self, request):
        return next(
            question for question in self.scripts if question in self.tokenizer.decode(request.prefix.token_ids)
        )

    def _reply(self, request, most):
        reply = next(self.scripts[self.question(request)])
        ids = reply if isinstance(reply, list) else self.tokenizer.encode(reply + self.stop, add_special_tokens=False)
        return Completion(ids[:most], [-i / 1000 for i in ids[:most]], "length" if len(ids) > most else "stop")


@contextmanager
def playing(model, folder, scripts, plugin="", stop="<|im_end|>", columns=None, **options):
    """Yields the job, the engine, and one episode per script."""
    rows = [{"question": question} | (columns or {}) for question in scripts]
    with prepare(parse_job(RLHFArguments, job_options(model, folder, rows, plugin, **options))) as job:
        engine, sampling = (
            Scripted(job.tokenizer, scripts, stop),
            sampling_of(job.args.sampling, job.args.model, job.tokenizer),
        )
        episodes = [Episode(place, place, prompt=prompt, seed=place) for place, prompt in enumerate(job.prompts)]
        loop = EventLoop()
        try:
            engine.finish(loop.start(job.harness.play(episode, engine, sampling) for episode in episodes))
        finally:
            loop.close(10)
        yield job, engine, episodes


def play(*arguments, **options):
    with playing(*arguments, **options) as (job, engine, episodes):
        return job.tokenizer, engine, episodes


def mask_of(episode):
    return episode.samples[0].loss_mask.tolist()


def assert_logprobs_are_the_engines(episode):
    (sample,) = episode.samples
    assert sample.rollout_logprobs.tolist() == pytest.approx((-sample.token_ids[sample.loss_mask] / 1000).tolist())


def trained_text(tokenizer, episode):
    return tokenizer.decode([i for i, kept in zip(episode.token_ids, mask_of(episode), strict=True) if kept])

import json
import textwrap
from contextlib import ExitStack, closing

import pytest

from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.data import load_prompts
from rlft.rewards import Rewards, orms
from tests.episodes import reply_to
from tests.tiny import make_tokenizer

ROWS = [{"question": f"Q{i}", "answer": f"So\n#### {i}"} for i in range(1, 4)]


class Job:
    """Rewards on a dataset, built and checked as a run does."""

    def __init__(self, args, tokenizer):
        self.prompts, _ = load_prompts(args.data, tokenizer, 1000)
        self.rewards = Rewards(args, tokenizer, "cpu")

    def score(self, *texts, step=0):
        """Give each text as a reply to each row. Returns one list per reward."""
        samples = [reply_to(p, [5] * len(text), text) for p in self.prompts for text in texts]
        return [list(column) for column in zip(*self.rewards.score(samples, step, 10), strict=True)]


@pytest.fixture
def job(tmp_path):
    registered = dict(orms)

    def job(*reward_funcs, rows=ROWS, plugin=None, tokenizer=None, **options):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if plugin:
            (tmp_path / "plugin.py").write_text(textwrap.dedent(plugin))
            options["external_plugins"] = [str(tmp_path / "plugin.py")]
        options |= dict(model="unused", dataset=[str(tmp_path / "rows.jsonl")], reward_funcs=list(reward_funcs))
        made = Job(parse_job(RLHFArguments, options), tokenizer or make_tokenizer())
        stack.enter_context(closing(made.rewards)).check(made.prompts)
        return made

    with ExitStack() as stack:
        yield job
    orms.clear()
    orms.update(registered)

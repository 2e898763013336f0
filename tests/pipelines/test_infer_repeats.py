"""`rlft infer --load_data_args true` gives the replies and scores of the run's own evaluation."""

import pytest

import rlft
from rlft.arguments.infer import InferArguments
from rlft.checkpoints.jobs import parse_job
from rlft.pipelines import infer
from tests.trainer.runs import options, read_log
from tests.turns.calculator import save_apprentice
from tests.turns.test_training import ROOT

PLUGIN = """
import zlib

from swift.rewards import ORM, orms
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns


def noise(text):
    return zlib.crc32(text.encode()) % 100 / 100


class Late(ORM):
    def __call__(self, completions, trainer_state, **_):
        return [noise(text) + trainer_state.epoch / trainer_state.max_steps for text in completions]


class Again(MultiTurnScheduler):
    def check_finished(self, request, choice, turn):
        return turn == 2

    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": "Again"})
        return {"infer_request": request}


class Game(Env):
    async def reset(self, request):
        self.turn = 0
        return "Guess", {}, ""

    async def step(self, messages):
        self.turn += 1
        return "No", noise(messages[-1]["content"]), self.turn == 2, {}

    async def close(self):
        pass


orms["late"], multi_turns["again"], envs["game"] = Late, Again, Game
"""


def assert_repeats(checkpoint, evaluation, tmp_path):
    flags = dict(model=str(checkpoint), load_data_args=True, result_path=str(tmp_path / "replies.jsonl"))
    scores = infer.run(parse_job(InferArguments, flags))
    shared = {name: value for name, value in scores.items() if not name.startswith(("pass@", "prompts"))}
    assert "reward" in shared and shared == pytest.approx({name: evaluation.metrics[f"eval_{name}"] for name in shared})
    return scores, read_log(tmp_path, "replies.jsonl")


@pytest.fixture
def job(model_dir, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    rewards = dict(external_plugins=str(tmp_path / "plugin.py"), reward_funcs="late", reward_workers=0)
    sampling = dict(seed=7, temperature=1.3, top_p=0.9, top_k=50, num_generations_eval=3, split_dataset_ratio=0.2)
    return options(model_dir, tmp_path, **rewards, **sampling)


@pytest.mark.parametrize("more", [{}, dict(tuner_type="lora", torch_dtype="bfloat16")])
def test_every_checkpoint_repeats_its_evaluation(job, tmp_path, more):
    result = rlft.rlhf(**job | more | dict(max_steps=2, save_steps=1))
    assert_repeats(result.folder / "checkpoint-1", result.evaluations[1], tmp_path / "first")
    _, lines = assert_repeats(result.checkpoint, result.evaluations[2], tmp_path)
    assert [line["response"] for line in lines] == [
        text for _, *texts in result.evaluations[2].replies for text in texts
    ]


@pytest.mark.parametrize("turns", [dict(multi_turn_scheduler="again"), dict(gym_env="game")])
def test_schedulers_and_environments_are_played(job, tmp_path, turns):
    result = rlft.rlhf(**job | turns | dict(stop_words=[], max_completion_length=4))
    scores, lines = assert_repeats(result.checkpoint, result.evaluations[-1], tmp_path)
    assert scores["num_turns"] == 2 and [each["role"] for each in lines[0]["messages"]][-2:] == ["assistant", "user"]

    args = parse_job(
        InferArguments, dict(model=str(result.checkpoint))
    )  # only --load_data_args runs a checkpoint's code
    assert not (args.turns.enabled or args.reward.external_plugins or args.reward.reward_funcs)


def test_tools_are_called(tmp_path):
    example = ROOT / "examples" / "calculator"
    tools = dict(external_plugins=str(example / "plugin.py"), tools="calculator", max_turns=3, tool_workers=0)
    data = dict(dataset=str(example / "products.csv#32"), split_dataset_ratio=0.5, reward_funcs="final_number")
    settings = dict(stop_words=[], max_completion_length=16, max_length=100, learning_rate=1e-4, reward_workers=0)
    result = rlft.rlhf(**options(save_apprentice(tmp_path / "model"), tmp_path, **tools, **data, **settings))
    scores, _ = assert_repeats(result.checkpoint, result.evaluations[-1], tmp_path)
    assert scores["tools/call_frequency"] > 0 and scores["reward"] > 0


def test_flags_replace_the_runs_choices(job):
    flags = dict(model=str(rlft.rlhf(**job).checkpoint), load_data_args=True)
    for more, expected in ({}, (3, 1.3)), (dict(temperature=0), (1, 0)), (dict(num_samples=8), (8, 1.3)):
        sampling = parse_job(InferArguments, flags | more).sampling
        assert (sampling.num_samples, sampling.temperature) == expected

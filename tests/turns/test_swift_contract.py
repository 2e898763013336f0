"""What plugins get. The expected values are those that ms-swift 4.6.0's GRPO trainer gave to a recording plugin."""

import json
import re
import sys

import pytest

from rlft.arguments.rlhf import RLHFArguments
from rlft.checkpoints.jobs import parse_job
from rlft.errors import RunError, UserError
from rlft.pipelines.prepare import prepare
from rlft.plugins import find_named, load_file
from tests.episodes import reply_to
from tests.turns.helpers import call, job_options, playing, save_chat_model

QWEN = {"role": "system", "content": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."}
NO_THOUGHT = "<think>\n\n</think>\n\n"
RECORDER = """
    from copy import deepcopy
    from swift.rewards import ORM, orms
    from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

    seen = {"steps": []}

    class Record(ORM):
        def __call__(self, completions, **kwargs):
            seen.update(kwargs, completions=completions)
            return [0.0] * len(completions)

    class Again(MultiTurnScheduler):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            seen["built_with"] = kwargs

        def step(self, request, choice, turn):
            seen["steps"].append((deepcopy(request), choice))
            request.messages.append({"role": "user", "content": "again"})
            return {"infer_request": request}

    class Hint(MultiTurnScheduler):
        def step(self, request, choice, turn):
            ids, mask, _ = self.prepare_response_continuation(choice)
            hint = self.tokenizer.encode("ok", add_special_tokens=False)
            request.messages[-1]["content"] += "ok"
            return {"infer_request": request, "response_token_ids": ids + hint, "response_loss_mask": mask + [0, 0]}

    class Picture(MultiTurnScheduler):
        def step(self, request, choice, turn):
            request.images.append("cat.png")
            return {"infer_request": request}

    orms["record"] = Record
    multi_turns.update(again=Again, hint=Hint, picture=Picture)
"""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return {name: save_chat_model(tmp_path_factory.mktemp(name), name) for name in ("qwen2_5", "qwen3")}


def one_turn(model, folder, step=0, **options):
    rows = [{"question": f"Q{i}", "solution": str(i)} for i in range(4)]
    options = job_options(model, folder, rows, RECORDER, reward_funcs="record", reward_workers=0, **options)
    with prepare(parse_job(RLHFArguments, options | {"dataset_shuffle": False})) as job:
        samples = [reply_to(prompt, [7, 8, 9], "Hi", "stop") for prompt in job.prompts[:2] for _ in range(2)]
        job.rewards.score(samples, step, job.course.schedule.total_steps)
    return load_file(options["external_plugins"]).seen


def turns(model, folder, scheduler, replies, **options):
    options |= {"reward_funcs": "record", "multi_turn_scheduler": scheduler, "max_turns": 2}
    with playing(model, folder, {"Q1": replies}, RECORDER, **options) as (job, _, (played,)):
        job.rewards.score([played], 0, 1)
    return load_file(f"{folder}/plugin.py").seen, lambda text: job.tokenizer.encode(text, add_special_tokens=False)


def test_a_reward_of_one_turn(qwen, tmp_path):
    seen = one_turn(qwen["qwen2_5"], tmp_path, step=2, max_steps=10)
    assert seen["completions"] == ["Hi"] * 4 and seen["response_token_ids"] == [[7, 8, 9]] * 4
    assert seen["messages"][0] == [QWEN, {"role": "user", "content": "Q0"}, {"role": "assistant", "content": "Hi"}]
    assert seen["prompt_id"] == ["prompt_0", "prompt_0", "prompt_1", "prompt_1"]
    assert len({id for id in seen["request_id"] if re.fullmatch("chatcmpl-[0-9a-f]{32}", id)}) == 4
    assert seen["dataset"] == [f"{tmp_path}/rows.jsonl"] * 4 and seen["solution"] == ["0", "0", "1", "1"]
    assert (seen["finish_reason"], seen["is_truncated"]) == (["stop"] * 4, [False] * 4)
    assert seen["rollout_infos"] == [{}] * 4 and "trajectory_inputs" not in seen
    state = seen["trainer_state"]
    assert (state.global_step, state.max_steps, state.epoch, state.num_train_epochs) == (2, 10, 0.5, 3)
    assert (state.logging_steps, state.save_steps, state.is_world_process_zero) == (5, 500, True)


def test_a_reply_begins_with_the_empty_thought_that_its_template_wrote(qwen, tmp_path):
    seen = one_turn(qwen["qwen3"], tmp_path, enable_thinking=False)
    assert seen["completions"][0] == NO_THOUGHT + "Hi" and seen["response_token_ids"][0] == [7, 8, 9]
    assert [message["content"] for message in seen["messages"][0]] == ["Q0", NO_THOUGHT + "Hi"]


def test_a_scheduler_and_the_reward_that_shares_its_variables(qwen, tmp_path):
    columns = {"level": 3, "note": None, "data_dict": {"inner": 1}}
    seen, encode = turns(qwen["qwen2_5"], tmp_path, "again", [call("add", a=1), "B"], columns=columns)
    ((request, choice),) = seen["steps"]
    assert {"max_turns", "tokenizer", "template"} <= seen["built_with"].keys() and "gym_env" not in seen["built_with"]
    assert request.messages[0] == QWEN and [request.uuid] == seen["request_id"]
    assert (request.images, request.tools, request.objects, request.chat_template_kwargs) == ([], None, {}, {})
    assert {"level": 3, "inner": 1, "dataset": f"{tmp_path}/rows.jsonl"}.items() <= request.data_dict.items()
    assert "note" not in request.data_dict
    (made,) = choice.message.tool_calls
    assert (made.type, made.function.name, json.loads(made.function.arguments)) == ("function", "add", {"a": 1})
    assert seen["response_token_ids"] == [[encode(call("add", a=1) + "<|im_end|>"), encode("B<|im_end|>")]]
    assert seen["messages"][0][0] == QWEN and seen["rollout_infos"] == [{"num_turns": 2}]
    (row,) = seen["trajectory_inputs"][request.uuid]
    assert (row["response_token_ids"], row["finish_reason"]) == (seen["response_token_ids"][0], "stop")


def test_a_scheduler_sees_the_templates_opening_in_each_reply(qwen, tmp_path):
    seen, encode = turns(qwen["qwen3"], tmp_path, "again", ["A", "B"], enable_thinking=False)
    ((request, choice),) = seen["steps"]
    assert request.messages[-1]["content"] == choice.message.content == NO_THOUGHT + "A"
    assert choice.token_ids == encode("A<|im_end|>") and choice.message.tool_calls is None
    assert seen["completions"] == [NO_THOUGHT + "B"]
    assert seen["response_token_ids"] == [[encode(f"{NO_THOUGHT}{text}<|im_end|>") for text in "AB"]]


def test_a_reply_that_goes_on_is_one_list_of_ids(qwen, tmp_path):
    seen, encode = turns(qwen["qwen2_5"], tmp_path, "hint", ["A", "B"])
    assert seen["response_token_ids"] == [[encode("A<|im_end|>okB<|im_end|>")]]


def test_an_image_from_a_scheduler_is_refused(qwen, tmp_path):
    with pytest.raises(RunError, match="changed the request's images"):
        turns(qwen["qwen2_5"], tmp_path, "picture", ["A", "B"])


def test_a_plugin_may_register_what_the_run_does_not_use(qwen, tmp_path):
    plugin = """
        from swift.callbacks import callbacks_map
        from swift.dataset import DatasetMeta, ResponsePreprocessor, SubsetDataset, register_dataset

        class Sums(ResponsePreprocessor):
            def preprocess(self, row):
                return super().preprocess(row | {"query": "Add: " + row["query"]})

        callbacks_map["mine"] = object
        register_dataset(DatasetMeta(dataset_path="{}", subsets=[SubsetDataset("a")], preprocess_func=Sums()))
    """

    def prompts(registered):
        options = job_options(qwen["qwen3"], tmp_path, [{"question": "Q"}], plugin.replace("{}", registered))
        (tmp_path / "rows.jsonl").replace(tmp_path / "sums.jsonl")
        with prepare(parse_job(RLHFArguments, options | {"dataset": f"{tmp_path}/sums.jsonl#1"})) as job:
            return len(job.prompts)

    assert prompts("other.jsonl") == 1
    with pytest.raises(UserError, match=r"registers the dataset .*sums.jsonl#1, and rlft would read it without"):
        prompts("sums.jsonl")


def test_a_module_that_fails_to_import_says_why(tmp_path, monkeypatch):
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders/__init__.py").touch()
    (tmp_path / "graders/sums.py").write_text("import a_missing_library")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    with pytest.raises(UserError, match=r"No module named 'a_missing_library' \(at .*sums.py:1\)"):
        find_named("graders.sums.grade", {}, "reward")
    with pytest.raises(UserError, match="has no attribute 'grade'"):
        find_named("graders.grade", {}, "reward")

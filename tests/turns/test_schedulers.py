"""Plugins written for ms-swift."""

import json
import textwrap

import pytest

from rlft.errors import RunError, UserError
from tests.turns.helpers import assert_logprobs_are_the_engines, play, playing, trained_text

END, NEXT = "<|im_end|>", "<|im_end|>\n<|im_start|>assistant\n"
GUESSING = """
    from pathlib import Path
    from swift.rollout.gym_env import Env, envs

    class Guess(Env):
        async def reset(self, config):
            from swift.template import Messages
            self.secret = config.data_dict["secret"]
            return f"Guess for {config.data_dict['question']}", {}, self.env_config["rules"]

        async def step(self, action):
            right = int(action[-1]["content"]) == self.secret
            return "No.", 1 if right else -0.25, right, {"right": right}

        async def close(self):
            with Path(__file__).with_name("closed").open("a") as file:
                file.write("x")

    envs["guess"] = Guess
"""
GAME = {"secret": 7, "env_config": {"name": "guess", "rules": "Digits."}}


def scheduler(step, more=""):
    head = """
        from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns

        class Mine(MultiTurnScheduler):
            def step(self, infer_request, response_choice, current_turn):
                messages, ids, result = infer_request.messages, response_choice.token_ids, {}
    """
    body = (
        textwrap.indent(textwrap.dedent(step), " " * 8) + "\n        return {'infer_request': infer_request} | result\n"
    )
    return (
        textwrap.dedent(head) + body + textwrap.indent(textwrap.dedent(more), " " * 4) + "\nmulti_turns['mine'] = Mine"
    )


def play_mine(model, folder, replies, step, more="", **options):
    options = {"multi_turn_scheduler": "mine", "max_turns": 2} | options
    tokenizer, _, (played,) = play(model, folder, {"Q1": replies}, scheduler(step, more), **options)
    return played, tokenizer.decode(played.token_ids), trained_text(tokenizer, played)


@pytest.mark.parametrize(
    "step, read, trained, last",
    [
        (
            "messages.append({'role': 'user', 'content': 'Again'})",
            f"<think>a</think>b{END}\n<|im_start|>user\nAgain{NEXT}c{END}",
            f"<think>a</think>b{END}c{END}",
            "c",
        ),
        (
            "messages += [{'role': 'user', 'content': 'Again'}, {'role': 'assistant', 'content': 'So '}]",
            f"<think>a</think>b{END}\n<|im_start|>user\nAgain{NEXT}So c{END}",
            f"<think>a</think>b{END}c{END}",
            "So c",
        ),
        (
            "messages[-1]['content'] += '=4 '",
            f"<think>a</think>b=4 c{END}",
            f"<think>a</think>bc{END}",
            "<think>a</think>b=4 c",
        ),
        (
            """
            hint = self.infer_engine.default_template.tokenizer.encode(" Wait")
            messages[-1]["content"] = "<think>a Wait"
            result = {"response_token_ids": ids[:8] + hint, "response_loss_mask": [1] * 8 + [0] * len(hint)}
            """,
            f"<think>a Waitc{END}",
            f"<think>ac{END}",
            "<think>a Waitc",
        ),
    ],
    ids=["a new message", "a begun reply", "added text", "edited ids"],
)
def test_what_a_step_adds_is_read_but_not_trained(qwen, tmp_path, step, read, trained, last):
    played, *texts = play_mine(qwen, tmp_path, ["<think>a</think>b", "c"], step)
    assert texts == [read, trained] and played.replies[-1]["content"] == last
    assert_logprobs_are_the_engines(played)


def test_a_cut_reply_is_closed_by_the_template_and_hooks_decide_the_end(qwen, tmp_path):
    more = """
        def check_finished(self, infer_request, response_choice, current_turn):
            return response_choice.message.content == infer_request.data_dict["solution"]
    """
    step = """
        messages.append({"role": "user", "content": "?"})
        result["rollout_infos"] = {"ends": {response_choice.finish_reason}}
    """
    options = dict(max_turns=9, max_completion_length=3, columns={"solution": "4"})
    played, read, trained = play_mine(qwen, tmp_path, ["12345", "4"], step, more, **options)
    assert (read, trained) == (f"123{END}\n<|im_start|>user\n?{NEXT}4{END}", f"1234{END}")
    assert played.infos == {"ends": "{'length'}", "num_turns": 2} and played.finish_reason == "stop"


@pytest.mark.parametrize(
    "step, message",
    [
        ("messages[0]['content'] = 'Other'", "changed earlier messages"),
        ("result['response_token_ids'] = ids + [9]", "tokens that the model did not sample"),
        ("return infer_request", "returned a RolloutInferRequest from step"),
        ("1 / 0", r"raised ZeroDivisionError.*plugin.py:\d"),
        ("import time; time.sleep(5)", "did not finish step within --scheduler_timeout 1"),
    ],
)
def test_a_faulty_step_stops_the_run_and_names_the_row(qwen, tmp_path, step, message):
    with pytest.raises(RunError, match=f"rows.jsonl:1, turn 1: the scheduler mine .*{message}"):
        play_mine(qwen, tmp_path, ["a", "b"], step, scheduler_timeout=1)


def test_what_rlft_lacks_is_refused_by_name(qwen, tmp_path):
    with pytest.raises(UserError, match="defines `run`"):
        play_mine(qwen, tmp_path, [], "pass", "async def run(self): ...")
    for options, message in [
        ({"multi_turn_scheduler": "thinking_tips_scheduler"}, "lacks ms-swift's scheduler thinking_tips_scheduler"),
        ({"gym_env": "math_env"}, "Unknown environment 'math_env'"),
    ]:
        with pytest.raises(UserError, match=message):
            play(qwen, tmp_path, {"Q1": []}, **options)


def test_an_environment_gives_the_prompt_and_the_last_reward(qwen, tmp_path):
    scripts = {"Q1": ["1", "7"], "Q2": ["1", "2", "3", "7"]}
    options = dict(multi_turn_scheduler="gym_scheduler", max_turns=3, reward_funcs="format", reward_weights=[0.5, 2])
    with playing(qwen, tmp_path, scripts, GUESSING, columns=GAME, **options) as (job, _, played):
        scores = job.rewards.score(played, 0, 1)
    assert (job.rewards.names, scores) == (["format", "gym_reward"], [[0, 0.75], [0, -0.75]])
    assert job.tokenizer.decode(list(played[0].prompt.token_ids) + played[0].token_ids) == (
        f"<|im_start|>system\nDigits.{END}\n<|im_start|>user\nGuess for Q1{NEXT}"
        f"1{END}\n<|im_start|>user\nNo.{NEXT}7{END}"
    )
    assert [t.infos["gym_done"] for t in played] == [True, False] and played[0].infos["step_rewards"] == [-0.25, 1]
    assert (tmp_path / "closed").read_text() == "xx"


@pytest.mark.parametrize(("rules", "system"), [("Digits.", "Digits."), ("", "Be brief.")])
def test_env_config_may_be_a_cell_of_json_and_a_system_prompt_fills_in(qwen, tmp_path, rules, system):
    columns = {"secret": 7, "Env_Config": json.dumps({"rules": rules})}
    options = dict(columns=columns, gym_env="guess", system="Be brief.")
    tokenizer, _, (played,) = play(qwen, tmp_path, {"Q1": ["1", "7"]}, GUESSING, **options)
    assert (
        tokenizer.decode(list(played.prompt.token_ids))
        == f"<|im_start|>system\n{system}{END}\n<|im_start|>user\nGuess for Q1{NEXT}"
    )
    assert [message["content"] for message in played.replies] == ["1", "No.", "7"]


def test_environments_are_closed_after_an_error(qwen, tmp_path):
    scripts = {"Q1": ["no number"], "Q2": ["1"] * 99}
    with pytest.raises(RunError, match="ValueError"):
        play(qwen, tmp_path, scripts, GUESSING, columns=GAME, gym_env="guess")
    assert (tmp_path / "closed").read_text() == "xx"

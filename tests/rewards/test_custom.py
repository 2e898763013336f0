import asyncio
import importlib.util
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from rlft.errors import RunError, UserError
from rlft.runtime.workers import in_background

CHAT_ROWS = [{"prompt": [{"role": "user", "content": "Q"}], "solution": "$\\frac{1}{2}$"}]


@pytest.mark.parametrize("module", ["swift.rewards", "swift.plugin", "swift.plugin.orm"])
def test_swift_plugins_run_unchanged(job, module):
    plugin = f"""
        from {module} import ORM, orms
        from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
        from swift.utils import get_logger

        class Unused(MultiTurnScheduler): ...
        multi_turns["unused"] = Unused

        class Counting(ORM):
            calls = 0

            def __call__(self, completions, answer, **kwargs):
                get_logger().info_once("scoring")
                assert type(completions[0]) is str and kwargs["messages"][0][-1]["content"] == completions[0]
                assert kwargs["response_token_ids"][0] == [5, 5] and kwargs["is_truncated"][0] is False
                self.calls += 1
                step = kwargs["trainer_state"].global_step
                return [self.args.max_completion_length + 100 * self.calls + 10 * step + int(a[-1]) for a in answer]

        orms["counting"] = Counting
    """
    made = job("counting", plugin=plugin, max_completion_length=1000)
    assert made.score("hi") == [[1101, 1102, 1103]]
    assert made.score("hi", step=5) == [[1251, 1252, 1253]]
    assert importlib.util.find_spec("swift") is None


def test_a_swift_3_constructor_gets_options_and_the_tokenizer_by_name(job):
    plugin = """
        from swift.plugin import orms

        class Old:
            def __init__(self, tokenizer=None, cosine_max_len=1, unknown=7):
                self.value = len(tokenizer.encode("abc")) + cosine_max_len + unknown

            def __call__(self, texts, **kwargs):
                return [self.value] * len(texts)

        orms["old"] = Old
    """
    assert job("old", plugin=plugin, max_completion_length=90, reward_workers=0).score("x") == [[100] * 3]


def test_a_plugin_can_use_math_verifys_alarms_while_the_trainer_is_on_another_thread(job):
    plugin = """
        from swift.rewards import orms

        def swallowing(completions, solution, **kwargs):
            from math_verify import parse, verify
            try:
                return [verify(parse(s), parse(c)) for c, s in zip(completions, solution)]
            except Exception:
                return [0] * len(completions)

        orms["swallowing"] = swallowing
    """
    made = job("swallowing", plugin=plugin, rows=CHAT_ROWS)
    assert in_background(made.score, "0.5", "3").result() == [[1, 0]]


def test_columns_arrive_in_lower_case_too_and_a_rows_own_prompt_id_is_kept(job):
    def read(answer, prompt_id, level=None, **columns):
        return [answer[0] + prompt_id[0] + level[0] + columns["Answer"][0] + columns["x"][0]]

    row = {"Question": "Q", "Answer": 1, "prompt_id": 20, "Level": 300, "x": 4000, "X": 0}
    assert job(read, rows=[row]).score("reply") == [[4322]]


def test_trl_functions_get_messages_for_chats_and_either_form_for_text(job):
    seen = {}

    def spy(prompts, completions, completion_ids, log_metric, log_extra, **columns):
        seen.update(columns, prompt=prompts[0], completion=completions[0], ids=completion_ids[0])
        log_metric("size", len(completions))
        log_extra("twice", [2 * len(ids) for ids in completion_ids])
        return [0] * len(completions)

    made = job(spy, rows=CHAT_ROWS)
    made.score("hi")
    assert (seen["prompt"], seen["completion"]) == (CHAT_ROWS[0]["prompt"], [{"role": "assistant", "content": "hi"}])
    assert (seen["ids"], made.rewards.metrics, made.rewards.extras) == ([5, 5], {"size": 1}, [{"twice": 4}])

    job(spy, rows=[{"prompt": "Q", "a": "007"}, {"prompt": "R", "b": 1}]).score("hi")
    assert (seen["prompt"], seen["completion"], seen["a"], seen["b"]) == ("Q", "hi", ["007", None], [None, 1])
    assert (seen["prompt"][-1]["content"], seen["completion"][0]["content"]) == ("Q", "hi")
    assert (seen["completion"][0], seen["completion"][-1], seen["completion"][1:]) == ("h", "i", "i")


def test_functions_by_import_path_and_file(job, tmp_path):
    (tmp_path / "helper_of_mine.py").write_text("SCALE = 2")
    (tmp_path / "mine.py").write_text(
        "from helper_of_mine import SCALE\ndef size(completions): return [SCALE * len(c) for c in completions]"
    )
    names = ["trl.rewards.think_format_reward", f"{tmp_path}/mine.py:size"]
    made = job(*names, rows=[{"question": "Q"}])
    assert made.score("<think>a</think>b", "b") == [[1, 0], [34, 2]]
    assert made.rewards.names == names


def test_names_weights_and_kinds_of_number(job):
    def constant(completions, value):
        return value

    values = [np.array([1, 2, 3]), torch.tensor([0.5, 0, 1]), (True, None, np.float32(2))]
    made = job(*(partial(constant, value=value) for value in values), reward_weights=[1, 2, 3])
    assert made.score("x") == [[1, 2, 3], [0.5, 0, 1], [1, None, 2]]
    assert (made.rewards.names, made.rewards.weights) == (["constant", "constant_2", "constant_3"], [1, 2, 3])
    assert made.rewards.score([], 0, 1) == []


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1, "2", 3], "jsonl:2, the reward <lambda> returned '2'"),
        ([1, 2, float("nan")], "jsonl:3, the reward <lambda> returned nan"),
        ([[1], 2, 3], "jsonl:1, the reward <lambda> returned [1]"),
        ([1, np.zeros(2), 3], "jsonl:2, the reward <lambda> returned array"),
        ([1, 2], "returned 2 values for 3 completions"),
        (1.0, "returned 1.0, not a list"),
    ],
)
def test_what_a_reward_returns_is_checked(job, returned, message):
    with pytest.raises(RunError, match=re.escape(message)):
        job(lambda completions: returned).score("x")


@pytest.mark.parametrize(
    ("entry", "plugin", "message"),
    [
        ("acuracy", None, "Did you mean accuracy?"),
        ("no_such_module.f", None, "No module named 'no_such_module'"),
        ("math.pi", None, "is a float, not a function"),
        ("format", "x = 1\n1 / 0", r"ZeroDivisionError: division by zero \(at .*plugin.py:2\)"),
        ("format", "from swift.llm import register_model\nregister_model()", "no equivalent of swift.llm.register"),
        (lambda completions, anser: [], None, r"takes 'anser'.*The columns are \['question', 'answer'\]"),
        (lambda completion: [], None, "Did you mean completions.*YOUR_COLUMN"),
        (lambda completions, solution: [], None, """--columns '{"answer": "solution"}'"""),
        (
            "a",
            "from swift.rewards import *\norms['a'] = type('A', (ORM,), {'__init__': lambda s: 1 / 0})",
            "cannot start",
        ),
    ],
)
def test_mistakes_are_found_before_the_model_loads(job, entry, plugin, message):
    with pytest.raises(UserError, match=message):
        job(entry, plugin=plugin)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("{}['key']", r"raised KeyError: 'key' \(at .*plugin.py:7\)"),
        ("os._exit(3)", r"ended its process \(exit status 3\)"),
        ("re.match('(a+)+b', 'a' * 99)", "did not finish in 0.5 s"),
    ],
)
def test_a_failure_names_the_reward_and_the_row(job, fault, message):
    plugin = f"""
        import os, re
        from swift.rewards import orms

        def fragile(completions, question, **kwargs):
            if "Q2" in question:
                {fault}
            return [1] * len(completions)

        orms["fragile"] = fragile
    """
    before = set(psutil.Process().children())
    made = job("fragile", plugin=plugin, reward_timeout=0.5)
    with pytest.raises(RunError, match=rf"rows\.jsonl:2, the reward fragile {message}"):
        made.score("a", "b")
    made.rewards.close()
    assert set(psutil.Process().children()) <= before


def stuck(completions, question):
    with suppress(Exception):
        time.sleep(5 * ("Q3" in question))
    return [1] * len(completions)


async def stuck_async(completions, question):
    await asyncio.sleep(5 * ("Q3" in question))
    return [1] * len(completions)


@pytest.mark.parametrize(("reward", "in_thread"), [(stuck, False), (stuck, True), (stuck_async, False)])
def test_a_stuck_python_callable_ends_the_run(job, reward, in_thread):
    made = job(reward, reward_timeout=0.3)
    with pytest.raises(RunError, match=r"rows\.jsonl:3, the reward stuck\w* did not finish"):
        in_background(made.score, "x").result() if in_thread else made.score("x")


def test_async_rewards_and_workers_run_at_the_same_time(job, tmp_path):
    """Each call returns only once all four have begun."""
    plugin = f"""
        import asyncio, os, pathlib
        from swift.rewards import AsyncORM, orms

        class Meeting(AsyncORM):
            async def __call__(self, completions, question, **kwargs):
                folder = pathlib.Path({str(tmp_path)!r})
                (folder / f"{{os.getpid()}}.here").touch()
                while len(list(folder.glob("*.here"))) < 4:
                    await asyncio.sleep(0.01)
                return [10 * int(q[1]) + len(completions) for q in question]

        orms["a"] = orms["b"] = Meeting
    """
    made = job("a", "b", plugin=plugin, reward_workers=2, reward_timeout=30)
    assert made.score("x", "y") == [[12, 12, 24, 24, 34, 34]] * 2


def test_a_rewards_open_files_are_flushed_on_close(job, tmp_path):
    plugin = f"""
        from swift.rewards import ORM, orms

        class Logging(ORM):
            def __init__(self):
                self.log = open({str(tmp_path / "log")!r}, "w")

            def __call__(self, completions, **kwargs):
                return [self.log.write(text) for text in completions]

        orms["logging"] = Logging
    """
    made = job("logging", plugin=plugin)
    made.score("x")
    made.rewards.close()
    assert (tmp_path / "log").read_text() == "xxx"


@pytest.mark.skipif(sys.platform != "linux", reason="SIGIO ends a process only on Linux")
def test_no_process_outlives_a_killed_trainer_even_if_stuck_in_c():
    reward = "import re, subprocess; child = subprocess.Popen(['sleep', '60']); print(); re.match('(a+)+b', 'a' * 99)"
    script = f"from rlft.runtime.workers import Worker; Worker(eval, 'exec').call({reward!r}, 60)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        assert len(family) == 2
        try:
            trainer.communicate(timeout=10)  # the pipe closes when the last of them has died
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_an_in_process_reward_that_holds_the_gil_still_ends_the_run():
    script = (
        "import itertools; from rlft.runtime import workers; workers._GRACE_SECONDS = 0.2;"
        "workers.InProcess(lambda: sum).call(itertools.repeat(1), 0.1)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "Timeout" in ended.stderr


def test_a_background_call_stays_on_its_ranks_gpu(monkeypatch):
    """CUDA keeps a current device for each thread, as this stand-in for several GPUs does."""
    current = threading.local()
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: getattr(current, "gpu", 0))
    monkeypatch.setattr("torch.cuda.set_device", lambda gpu: setattr(current, "gpu", gpu))
    current.gpu = 3
    assert in_background(lambda: getattr(current, "gpu", 0)).result() == 3

"""Small distillation jobs for tests."""

import json
from pathlib import Path

from tests.trainer.runs import options


def lesson(number):
    """Most rows have a teacher's prompt, which may be longer or shorter than the student's."""
    hint = [f"with a much longer hint, say {number}", "hi", None][number % 3]
    return {
        "question": f"say {'ab' * (number % 4)}{number}",
        "response": "ok " * (1 + number % 5),
        "teacher_prompt": hint,
    }


LESSONS = [lesson(number) for number in range(24)]


def write_rows(folder, rows):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "lessons.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [str(Path(folder, "lessons.jsonl"))]


def gkd(model_dir, folder, rows=LESSONS, **overrides):
    job = dict(rlhf_type="gkd", dataset=write_rows(folder, rows), reward_funcs=[], num_generations=1)
    return options(model_dir, folder, **job | {"gradient_accumulation_steps": 1} | overrides)

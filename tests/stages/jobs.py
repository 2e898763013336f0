"""Small jobs of the stages for tests."""

import json

from tests.trainer.runs import read_log

ROWS = [
    {"query": f"q{'x' * (i % 3)}{i}", "response": "yes" + "!" * (i % 4), "rejected_response": "no", "margin": i / 8}
    for i in range(8)
]
# A large epsilon makes AdamW's step proportional to the gradient, so rounding in tiny gradients stays tiny.
LINEAR = {"adam_epsilon": 1.0, "learning_rate": 0.1, "weight_decay": 0, "max_grad_norm": 0}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def losses(result):
    return [line["loss"] for line in read_log(result.folder) if "loss" in line]

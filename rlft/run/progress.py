"""Where a run stands between two steps, apart from its weights and moments."""

from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from rlft.run.folder import write_json
from rlft.run.saved import PROGRESS, read_json
from rlft.trainer.evaluation import Evaluation
from rlft.trainer.rows import Row

ROLLOUT = "rollout.safetensors"


@dataclass(frozen=True)
class Progress:
    """Every random stream follows from the seed and `position`, so none has a state to keep."""

    step: int
    position: int  # prompts drawn
    queue: list[Row]  # a row that is trained on again is in it more than once
    evaluations: list[Evaluation]
    optimizer: dict[str, Any]
    reporter: dict[str, Any]

    @property
    def is_evaluated(self) -> bool:
        return any(evaluation.step == self.step for evaluation in self.evaluations)

    def write(self, folder: Path) -> None:
        rows = {row: number for number, row in enumerate(dict.fromkeys(self.queue))}
        tensors = {
            f"{number}/{field.name}": tensor.clone()
            for row, number in rows.items()
            for field in fields(row)
            if isinstance(tensor := getattr(row, field.name), torch.Tensor)
        }
        prompts = {f"{number}/prompt_ids": torch.tensor(row.prompt_ids) for row, number in rows.items()}
        save_file(tensors | prompts, folder / ROLLOUT)
        plain = {
            "queue": [rows[row] for row in self.queue],
            "advantages": [row.advantage for row in rows],
            "evaluations": [asdict(evaluation) for evaluation in self.evaluations],
        }
        write_json(folder / PROGRESS, vars(self) | plain)

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        saved, tensors = read_json(folder / PROGRESS), load_file(folder / ROLLOUT)
        parts: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, tensor in tensors.items():
            number, name = key.split("/")
            # Copies, because the file may be deleted while its rows are in use.
            parts[int(number)][name] = tuple(tensor.tolist()) if name == "prompt_ids" else tensor.clone()
        rows = [Row(**parts[number], advantage=advantage) for number, advantage in enumerate(saved["advantages"])]
        queue, evaluations = [rows[i] for i in saved["queue"]], [Evaluation(**entry) for entry in saved["evaluations"]]
        return cls(saved["step"], saved["position"], queue, evaluations, saved["optimizer"], saved["reporter"])

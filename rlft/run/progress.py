"""Where a run stands between two steps, apart from its weights and moments."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from rlft.checkpoints.saved import PROGRESS
from rlft.data.episode import Episode, samples_of
from rlft.data.sample import Prefix, Sample
from rlft.files import read_json, write_json
from rlft.run.outcome import Evaluation
from rlft.runtime.mesh import Mesh
from rlft.runtime.transfer import announce, deal

ROLLOUT = "rollout.safetensors"
_KEPT = ("id", "group", "advantage")  # of an episode
_PREFIXES = {"prefix": "prompt_ids", "teacher_prefix": "teacher_prompt_ids"}  # and their names in the file


@dataclass(frozen=True)
class Progress:
    """Every random stream follows from the seed and `position`, so none has a state to keep."""

    step: int
    position: int  # rows drawn
    buffer: list[Episode]
    evaluations: list[Evaluation]
    optimizer: dict[str, Any]
    reporter: dict[str, Any]

    @property
    def is_evaluated(self) -> bool:
        return any(evaluation.step == self.step for evaluation in self.evaluations)

    def gathered(self, mesh: Mesh) -> list[Sample]:
        """The buffer's samples, on the first rank."""
        return deal(mesh, [samples_of(self.buffer), *[[]] * (mesh.size - 1)])

    def write(self, folder: Path, samples: list[Sample]) -> None:
        arrays: dict[str, np.ndarray] = {}
        for number, sample in enumerate(samples):
            prefixes = {_PREFIXES[name]: np.array(prefix.token_ids) for name, prefix in sample.prefixes().items()}
            arrays |= {f"{number}/{name}": array for name, array in (sample.arrays() | prefixes).items()}
        save_file(arrays, folder / ROLLOUT)
        numbers = {episode: number for number, episode in enumerate(dict.fromkeys(self.buffer))}
        episodes = [
            {name: getattr(each, name) for name in _KEPT} | {"versions": [sample.version for sample in each.samples]}
            for each in numbers
        ]
        plain = {"buffer": [numbers[each] for each in self.buffer], "evaluations": list(map(asdict, self.evaluations))}
        write_json(folder / PROGRESS, vars(self) | plain | {"episodes": episodes})

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        saved, parts = _upgraded(read_json(folder / PROGRESS)), defaultdict[int, dict[str, Any]](dict)
        for key, array in load_file(folder / ROLLOUT).items():
            number, name = key.split("/")
            parts[int(number)][name] = array.copy()  # the file may be deleted while its samples are in use
        samples = (_sample(parts[number]) for number in range(len(parts)))
        episodes = [
            Episode(samples=[replace(next(samples), version=version) for version in entry.pop("versions")], **entry)
            for entry in saved["episodes"]
        ]
        buffer, evaluations = [episodes[i] for i in saved["buffer"]], [Evaluation(**e) for e in saved["evaluations"]]
        return cls(saved["step"], saved["position"], buffer, evaluations, saved["optimizer"], saved["reporter"])

    def shared_out(self, mesh: Mesh) -> "Progress":
        """After every rank has read all of it, each keeps its share of the samples."""
        episodes = list(dict.fromkeys(self.buffer))
        shared = dict(zip(episodes, announce(mesh, list(mesh.share(episodes))), strict=True))
        for whole, episode in shared.items():
            episode.advantage = whole.advantage
        return replace(self, buffer=[shared[episode] for episode in self.buffer])


def _sample(arrays: dict[str, Any]) -> Sample:
    arrays |= {name: Prefix.of(arrays.pop(saved).tolist()) for name, saved in _PREFIXES.items() if saved in arrays}
    return Sample.of(**arrays)


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """In format 1 an episode was one sample."""
    if "queue" not in saved:
        return saved
    episodes = [{"advantage": advantage, "versions": [saved["step"]]} for advantage in saved["advantages"]]
    return saved | {"buffer": saved["queue"], "episodes": episodes}

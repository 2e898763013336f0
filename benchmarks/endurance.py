"""Check that memory and step time stay flat over a long run, with evaluations and checkpoints.

python -m benchmarks.endurance [--steps 500] [--shape tiny] [--options '{"tuner_type": "lora"}'] [--json]
torchrun --nproc-per-node 2 -m benchmarks.endurance --options '{"fsdp": true}'
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch

import rlft
from benchmarks import workloads
from benchmarks.output import conclude, make_parser
from benchmarks.trainers import Case, save_model

MOST_GROWTH = {"host_mib": 1.03, "gpu_mib": 1.03, "open_files": 1.0, "threads": 1.0, "step_ms": 1.15, "cpu_ms": 1.15}


class Probe:
    """A random reward, which leaves the workload as it is, and takes a reading at each step."""

    def __init__(self) -> None:
        self.readings: dict[int, dict[str, float]] = {}
        self.process, self.rng, self.clocks = psutil.Process(), random.Random(0), (0.0, 0.0)

    def __call__(self, completions: list, trainer_state: object, **_: object) -> list[float]:
        before, self.clocks = self.clocks, (time.perf_counter(), time.process_time())
        reading = {
            "host_mib": self.process.memory_info().rss / 2**20,
            "gpu_mib": torch.cuda.memory_allocated() / 2**20,
            "open_files": self.process.num_fds(),
            "threads": self.process.num_threads(),
            "step_ms": 1000 * (self.clocks[0] - before[0]),
            "cpu_ms": 1000 * (self.clocks[1] - before[1]),  # other programs disturb this one less
        }
        self.readings.setdefault(trainer_state.global_step, reading)
        return [self.rng.random() for _ in completions]

    def medians(self, steps: range) -> dict[str, float]:
        return {name: median(self.readings[step][name] for step in steps) for name in MOST_GROWTH}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--shape", choices=workloads.SHAPES, default="tiny")
    parser.add_argument("--options", type=json.loads, default={}, help="more of rlft's options, as JSON")
    args, probe = parser.parse_args(), Probe()
    with tempfile.TemporaryDirectory() as folder:
        save_model(args.shape, "tiny", f"{folder}/model")
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(json.dumps(row) + "\n" for row in Case(args.shape, "tiny", steps=9).texts()))
        options = dict(
            **dict(model=f"{folder}/model", dataset=prompts, output_dir=folder, reward_funcs=[probe]),
            **dict(tuner_type="full", learning_rate=1e-6, max_steps=args.steps, max_completion_length=16),
            **dict(num_generations=4, per_device_train_batch_size=8, split_dataset_ratio=0.05),
            **dict(save_steps=50, save_total_limit=2, logging_steps=50),
        )
        rlft.rlhf(**options | args.options)
    window = args.steps // 5  # the first tenth is the warm-up
    early, late = (probe.medians(range(start, start + window)) for start in (window // 2, args.steps - window))
    grown = [name for name, limit in MOST_GROWTH.items() if late[name] > limit * early[name]]
    if os.environ.get("RANK", "0") == "0":
        for name in MOST_GROWTH:
            print(f"{name:11} {early[name]:8.1f} early {late[name]:8.1f} late", file=sys.stderr)
        conclude(args, early=early, late=late)
    if grown:
        sys.exit(f"Not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()

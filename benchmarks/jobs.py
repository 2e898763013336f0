"""Time the jobs that people run: sampling beside vLLM, and whole steps beside tuned TRL with colocated vLLM.

python -m benchmarks.jobs [JOB ...] [--parts sampling step] [--json]
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks import sampling
from benchmarks.output import conclude, make_parser, say
from benchmarks.trainers import Case, isolated, model_folder, time_rlft, time_trl


class Job(NamedTuple):
    """The targets are multiples of the peer's speed."""

    case: Case
    sampling_target: float
    step_target: float
    async_target: float | None = None


# A long job is timed for one step, after one that is not counted.
_LONG = dict(workload="reasoning", prompts=32, trl_batch=2, steps=2)
JOBS = {
    "math": Job(Case(steps=5), 2.3, 2.5, 3.3),
    "context": Job(Case(workload="context", trl_batch=4, steps=3), 2, 5),
    "reasoning": Job(Case("4b", **_LONG), 1.2, 1.5),
    "qwen3.5": Job(Case("qwen3.5-2b", trl_batch=4, steps=3), 2, 2),
    "qwen3.5-reasoning": Job(Case("qwen3.5-4b", lora=True, **_LONG), 1.3, 1.5),
    "gemma3": Job(Case("gemma3-1b", steps=3), 1.5, 2),
    "moe": Job(Case("moe", lora=True, trl_batch=8, steps=3), 1.5, 2),
    "gpt-oss": Job(Case("gpt-oss", lora=True, trl_batch=8, steps=3), 1.5, 2),
    "olmo2": Job(Case("olmo2-1b", steps=3), 0.8, 1),
    "tiny": Job(Case("tiny", "tiny", prompts=4, trl_batch=8, steps=3), 1, 1, 1),  # on a CPU, set VLLM_USE_AOT_COMPILE=0
}
Timing = tuple[str, float, float, float]  # what was timed, rlft's and its peer's tokens a second, and the target


def time_sampling(job: Job, args: argparse.Namespace) -> Iterator[Timing]:
    case = job.case
    given = dict(shape=case.shape, workload=case.workload, prompts=case.prompts, repeats=case.steps - 1)
    options = argparse.Namespace(**vars(sampling.parse_arguments([])) | given | {"vllm_memory": args.vllm_memory})
    ours, theirs = (isolated(sampling.measure, engine, options)["tokens_per_second"] for engine in ("rlft", "vllm"))
    yield "sampling", ours, theirs, job.sampling_target


def time_steps(job: Job, args: argparse.Namespace) -> Iterator[Timing]:
    """In sampled tokens a second, because the two trainers do not draw the same lengths."""
    case = replace(job.case, trl={"vllm_gpu_memory_utilization": args.trl_memory})

    def speed(result: dict[str, float]) -> float:
        return case.prompts * case.group * result["mean_length"] / result["seconds"]

    with model_folder(case.shape, case.workload) as folder:
        theirs = speed(isolated(time_trl, case, folder, True))
        for name, target in ("step", job.step_target), ("async step", job.async_target):
            if target:  # one step more than is timed: a run's last step has no next batch to start
                options = {"async_generate": name != "step", "max_steps": case.steps + 1}
                yield name, speed(isolated(time_rlft, replace(case, rlft=options), folder, True)), theirs, target


PARTS = {"sampling": time_sampling, "step": time_steps}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS)[:-1], help=", ".join(JOBS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--vllm_memory", type=float, default=0.8, help="gpu_memory_utilization of vLLM alone")
    parser.add_argument("--trl_memory", type=float, default=0.3, help="TRL's vllm_gpu_memory_utilization")
    args, results = parser.parse_args(), []
    for name in args.jobs:
        for part in args.parts:
            for timed, ours, theirs, target in PARTS[part](JOBS[name], args):
                results.append(dict(job=name, timed=timed, rlft=ours, peer=theirs, ratio=ours / theirs, target=target))
                speeds = f"rlft {ours:7,.0f}   peer {theirs:7,.0f} tokens/s"
                say(args, f"{name:18} {timed:10} {speeds}   {ours / theirs:4.2f} x (target {target})")
    conclude(args, results=results)


if __name__ == "__main__":
    main()

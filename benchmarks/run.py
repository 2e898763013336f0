"""Time whole steps, sampling included: rlft with each engine beside tuned TRL with colocated vLLM.

python -m benchmarks.run [--engines embedded vllm async] [--shape 1.5b] [--workload math] [--json]
"""

import sys
from dataclasses import replace

from benchmarks import workloads
from benchmarks.output import conclude, make_parser, say
from benchmarks.trainers import Case, isolated, model_folder, time_rlft, time_trl

ENGINES = {
    "embedded": ({}, 2.0),
    "vllm": ({"use_vllm": True}, 1.4),
    "async": ({"use_vllm": True, "async_generate": True}, 2.0),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--shape", choices=workloads.SHAPES, default="1.5b")
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="math")
    parser.add_argument("--steps", type=int, default=5, help="odd, because async rollouts end in pairs")
    parser.add_argument("--trl_memory", type=float, default=0.12, help="TRL's vllm_gpu_memory_utilization")
    args = parser.parse_args()
    case = Case(args.shape, args.workload, steps=args.steps, trl={"vllm_gpu_memory_utilization": args.trl_memory})
    results = {}

    def report(name: str, result: dict, target: float | None = None) -> None:
        peer = results.get("trl", result)
        results[name] = result | {"ratio": peer["seconds"] / result["seconds"], "target": target}
        say(
            args,
            f"{name:9} {result['seconds']:5.2f} s a step   mean length {result['mean_length']:4.0f}   "
            f"{results[name]['ratio']:4.2f} x (target {target or '-'})   "
            f"first step after {result['first_step_seconds']:.0f} s",
        )

    with model_folder(args.shape, args.workload) as folder:
        report("trl", isolated(time_trl, case, folder, True))
        for name in args.engines:
            options, target = ENGINES[name]
            # One step more than is timed: a run's last step has no next batch to sample meanwhile.
            ours = replace(case, rlft=options | {"max_steps": args.steps + 1})
            report(name, isolated(time_rlft, ours, folder, True), target)
    conclude(args, results=results)
    lengths = [result["mean_length"] for result in results.values()]
    if max(lengths) > 1.2 * min(lengths):
        sys.exit("Not comparable: the trainers sampled completions of different lengths.")


if __name__ == "__main__":
    main()

"""Time the update on fixed rollouts, rlft at its defaults beside tuned TRL.

python -m benchmarks.step [CASE ...] [--json]
"""

from contextlib import ExitStack

import torch

from benchmarks import workloads
from benchmarks.output import compare, conclude, make_parser
from benchmarks.trainers import Case, isolated, model_folder, time_rlft, time_trl

TARGETS = {"math": 2, "context": 8, "flat": 3, "lora": 2, "kl": 2}
CASES = {
    "math": Case(),
    "context": Case(workload="context", trl_batch=4, steps=3),
    "flat": Case(flat_share=0.4),
    "lora": Case(lora=True),
    "kl": Case(beta=0.04),
    "0.5b": Case("0.5b", trl_batch=32),
    "8b-lora": Case("8b", lora=True, trl_batch=4, prompts=8, steps=3),
    "moe": Case("moe", trl_batch=8, steps=3),
    "8k": Case(workload="long", prompts=2, trl_batch=2, steps=3),
    "groups-of-2": Case(prompts=64, group=2, steps=3),
    "groups-of-64": Case(prompts=2, group=64, steps=3),
    "24gib-lora": Case(lora=True, memory_gib=24, trl_batch=4, steps=3),
    "qwen3.5": Case("qwen3.5-2b", prompts=4, trl_batch=4, steps=3),
    "gemma3": Case("gemma3-1b", prompts=8, steps=3),
    "gpt-oss": Case("gpt-oss", lora=True, prompts=8, trl_batch=8, steps=3),
    "tiny": Case("tiny", "tiny", prompts=5, flat_share=0.4, trl_batch=8),  # a smoke run for a CPU
}


def matrix_peak() -> float:
    """FLOP/s of one large bf16 product."""
    from triton.testing import do_bench

    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / (do_bench(lambda: matrix @ matrix, return_mode="median") / 1000)


def matrix_flops(case: Case) -> float:
    """A dense model's linear layers in a step: three products for a trained weight, two for a frozen one."""
    model = workloads.make_model(case.shape, "meta")
    head = model.lm_head.weight.numel()
    body = sum(module.weight.numel() for module in model.model.modules() if isinstance(module, torch.nn.Linear))
    groups = [group for step in range(1, case.steps) for group in case.groups(step)]
    prompt_tokens = sum(len(prompt) for prompt, _ in groups)
    completion_tokens = sum(len(ids) for _, completions in groups for ids in completions)
    products = (2 if case.lora else 3) + bool(case.beta)
    total = 2 * products * (body * prompt_tokens + (body + head) * completion_tokens) * (1 - case.flat_share)
    return total / (case.steps - 1)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(TARGETS), help=", ".join(CASES))
    args = parser.parse_args()
    peak = isolated(matrix_peak) if torch.cuda.is_available() else None
    results, folders = {}, {}
    with ExitStack() as stack:
        for name in args.cases:
            case = CASES[name]
            if case.shape not in folders:
                folders[case.shape] = stack.enter_context(model_folder(case.shape))
            ours, theirs = (isolated(time, case, folders[case.shape], False) for time in (time_rlft, time_trl))
            share = (
                matrix_flops(case) / ours["seconds"] / peak
                if peak and case.shape not in ("moe", "gpt-oss")
                else float("nan")
            )
            remark = f"{share:.0%} of the matrix peak"
            results[name] = compare(args, name, ours, theirs, TARGETS.get(name), remark) | {"peak_share": share}
    conclude(args, matrix_peak=peak, results=results)


if __name__ == "__main__":
    main()

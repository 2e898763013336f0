"""The least memory that training needs in each layout: computed for five sizes, or measured for one on one GPU.

python -m benchmarks.memory [--measure] [--shape 1.5b] [--json]
"""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import workloads
from benchmarks.output import conclude, make_parser
from benchmarks.trainers import Case, isolated, model_folder, time_rlft
from rlft.arguments.distributed import DistributedArguments
from rlft.arguments.model import TunerArguments
from rlft.model.families import Family
from rlft.model.lora import make_trainable
from rlft.model.memory import GIB, LOSS_WORKSPACE, ActivationCost, optimizer_bytes
from rlft.model.sharding import gathered_bytes

MICRO_BATCH_TOKENS = 4096
SIZES = {
    "1.5B": workloads.SHAPES["1.5b"],
    "8B": workloads.SHAPES["8b"],
    "14B": workloads.make_shape("qwen3", 5120, 17408, 40, 40, 8, head_dim=128),  # Qwen3-14B
    "32B": workloads.make_shape("qwen3", 5120, 25600, 64, 64, 8, head_dim=128),  # Qwen3-32B
    "70B": workloads.make_shape("llama", 8192, 28672, 80, 64, 8, vocab_size=128_256),  # Llama 3 70B
}
LAYOUTS = {
    "one GPU or DDP": (DistributedArguments(), 1),
    "zero2, 8 GPUs": (DistributedArguments(deepspeed="zero2"), 8),
    "FSDP2, 8 GPUs": (DistributedArguments(fsdp=True), 8),
    "FSDP2, 32 GPUs": (DistributedArguments(fsdp=True), 32),
    "offload": (DistributedArguments(fsdp_offload=True), 1),
}


def computed(shape: dict, tuner: str) -> dict[str, float]:
    """GiB on each GPU in bfloat16, with a reference and one recomputed micro-batch; and on the hosts, with offload."""
    config = AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        weights = 2 * model.num_parameters() * (2 if tuner == "full" else 1)
        model = make_trainable(model, TunerArguments(tuner_type=tuner), seed=0)
    state = weights + optimizer_bytes(sum(p.numel() for p in model.parameters() if p.requires_grad), torch.bfloat16)
    work = (
        MICRO_BATCH_TOKENS * ActivationCost.of(Family(config), torch.bfloat16, fused=True).checkpointed + LOSS_WORKSPACE
    )
    sizes = {}
    for name, (options, ranks) in LAYOUTS.items():
        layout = options.layout(ranks, lora=tuner == "lora")
        kept = 0 if layout.offload else state / ranks if layout.sharded else state
        sizes[name] = kept + gathered_bytes(model, layout) + work
    return {name: size / GIB for name, size in (sizes | {"offload, host": state}).items()}


def measured(shape: str, folder: str, tuner: str, offload: bool) -> dict[str, float]:
    """Two updates of 8 completions under the same assumptions, without sampling."""
    options = dict(
        fsdp_offload=offload, gradient_checkpointing=True, max_tokens_per_pass=MICRO_BATCH_TOKENS, report_to="none"
    )
    case = Case(
        shape, "tiny" if shape == "tiny" else "math", prompts=1, lora=tuner == "lora", beta=0.04, steps=2, rlft=options
    )
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 4))  # for the offloaded optimizer
    result = time_rlft(case, folder, sample=False)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    print(f"{tuner}, offload {offload}: GPU {result['peak_gib']:.1f} GiB, host {host:.1f} GiB", file=sys.stderr)
    return {"GPU": result["peak_gib"], "host": host}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--measure", action="store_true", help="run the four cases that need one GPU, side by side")
    parser.add_argument("--shape", choices=workloads.SHAPES, default="1.5b")
    args, tuners = parser.parse_args(), ("full", "lora")
    if args.measure:
        with model_folder(args.shape) as folder, ThreadPoolExecutor(4) as pool:
            runs = {
                f"{tuner}{', offload' * offload}": pool.submit(isolated, measured, args.shape, folder, tuner, offload)
                for tuner in tuners
                for offload in (False, True)
            }
            rows = {name: run.result() for name, run in runs.items()}
    else:
        rows = {f"{size}, {tuner}": computed(shape, tuner) for tuner in tuners for size, shape in SIZES.items()}
    if args.json:
        conclude(args, gib=rows)
        return
    print("| GiB |", " | ".join(next(iter(rows.values()))), "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{size:,.1f}" for size in row.values()), "|")


if __name__ == "__main__":
    main()

"""The batch arithmetic. Every size counts completions ("rows"), as in ms-swift and TRL."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rlft.arguments.grpo import GRPOArguments
from rlft.arguments.optimization import OptimizationArguments

MOST_ROWS = 2**20  # in a step or a rollout


@dataclass(frozen=True)
class BatchPlan:
    world_size: int
    device_rows: int  # one device's share of a micro-batch
    micro_batch_rows: int  # over all devices
    accumulation: int  # micro-batches per optimizer step
    step_rows: int
    rollout_rows: int
    prompts_per_rollout: int


def plan_batch(optimization: OptimizationArguments, grpo: GRPOArguments, world_size: int) -> BatchPlan:
    """Fill in the sizes that were not given. `batch_problems` says whether the result is sound."""
    accumulation, group = optimization.gradient_accumulation_steps or 1, grpo.num_generations
    micro_batches = grpo.steps_per_generation or accumulation
    if optimization.per_device_train_batch_size:
        device_rows = optimization.per_device_train_batch_size
    elif grpo.steps_per_generation and grpo.generation_batch_size:
        device_rows = max(1, grpo.generation_batch_size // (world_size * micro_batches))
    else:
        device_rows = group // math.gcd(group, world_size * micro_batches)
    micro_batch_rows = device_rows * world_size
    rollout_rows = grpo.generation_batch_size or micro_batch_rows * micro_batches
    step_rows, prompts = micro_batch_rows * accumulation, rollout_rows // group
    return BatchPlan(world_size, device_rows, micro_batch_rows, accumulation, step_rows, rollout_rows, prompts)


def too_many_rows(rows: int) -> str:
    return (
        f"A batch of {rows:,} rows is more than the limit of {MOST_ROWS:,}. Lower --per_device_train_batch_size, "
        "--gradient_accumulation_steps or, where they apply, --steps_per_generation and --generation_batch_size."
    )


def batch_problems(plan: BatchPlan, grpo: GRPOArguments) -> Iterator[str]:
    rows, group, micro_batches = plan.rollout_rows, grpo.num_generations, grpo.steps_per_generation or 1
    micro_batch = f"--per_device_train_batch_size {plan.device_rows} x {plan.world_size} device(s)"
    if (largest := max(rows, plan.step_rows)) > MOST_ROWS:
        yield too_many_rows(largest)
    elif rows % plan.micro_batch_rows:
        multiple = math.lcm(plan.micro_batch_rows, group)
        yield (
            f"--generation_batch_size {rows} is not a whole number of micro-batches of {plan.micro_batch_rows} "
            f"({micro_batch}) in groups of --num_generations {group}. Use a multiple of {multiple}."
        )
    elif rows != plan.micro_batch_rows * micro_batches:
        yield (
            f"--generation_batch_size {rows} disagrees with --steps_per_generation {micro_batches}, which samples "
            f"{plan.micro_batch_rows * micro_batches} completions at once ({micro_batch} x {micro_batches}). Keep one."
        )
    elif rows % group:
        multiple = group // math.gcd(group, plan.world_size * micro_batches)
        yield (
            f"A rollout of {rows} completion(s) does not divide into groups of --num_generations {group}. It is "
            f"{micro_batch} x {micro_batches} micro-batch(es), set by --gradient_accumulation_steps, "
            f"--steps_per_generation or --generation_batch_size. Make it a multiple of {group}, for example with "
            f"--per_device_train_batch_size {math.ceil(plan.device_rows / multiple) * multiple}."
        )

"""Fine-tune language models with GRPO."""

import os
from pkgutil import resolve_name
from typing import Any

# By default torch's idle CPU threads spin for so long that a run is 20 times slower beside any other busy process.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def rlhf(**options: Any) -> Any:
    """Run the job of `rlft rlhf` in this process, with its flags as keywords. `reward_funcs` may hold functions.

    Raises `rlft.errors.UserError` for a mistake in the options or files, and `RunError` if the run cannot go on.
    """
    from rlft.arguments.offline import rlhf_job

    return _train(rlhf_job(options), options, "rlft.pipelines.rlhf:run")


def sft(**options: Any) -> Any:
    """Run the job of `rlft sft`, as `rlhf` runs its own."""
    from rlft.arguments.offline import SFTArguments

    return _train(SFTArguments, options, "rlft.pipelines.sft:run")


def _train(job: Any, options: dict[str, Any], pipeline: str) -> Any:
    from rlft.arguments.world import processes_to_launch
    from rlft.checkpoints.jobs import parse_job
    from rlft.errors import UserError

    args = parse_job(job, options)
    if processes_to_launch() and not args.dry_run:
        raise UserError(
            "NPROC_PER_NODE and NNODES only launch the `rlft` command. Start a Python script with torchrun instead."
        )
    return resolve_name(pipeline)(args)  # imports torch, so only once the options are known to be sound

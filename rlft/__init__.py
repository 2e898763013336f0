"""Fine-tune language models with GRPO."""

import os
from typing import Any

# By default torch's idle CPU threads spin for so long that a run is 20 times slower beside any other busy process.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def rlhf(**options: Any) -> Any:
    """Run the job of `rlft rlhf` in this process, with its flags as keywords. `reward_funcs` may hold functions.

    Raises `rlft.errors.UserError` for a mistake in the options or files, and `RunError` if the run cannot go on.
    """
    from rlft.arguments.parsing import parse
    from rlft.arguments.rlhf import RLHFArguments
    from rlft.arguments.world import processes_to_launch
    from rlft.errors import UserError

    args = parse(RLHFArguments, options)
    if processes_to_launch() and not args.dry_run:
        raise UserError(
            "NPROC_PER_NODE and NNODES only launch the `rlft` command. Start a Python script with torchrun instead."
        )

    from rlft.pipelines.rlhf import run  # imports torch, so only once the options are known to be sound

    return run(args)

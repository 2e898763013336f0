"""How many processes train, from the variables of ms-swift's launcher and of torchrun."""

import os

from rlft.errors import UserError


def count(variable: str, default: int = 1, at_least: int = 1) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) < at_least:
        raise UserError(f"The variable {variable} must be a whole number of at least {at_least}, not {text!r}.")
    return int(text)


def processes_to_launch() -> int:
    """How many processes NPROC_PER_NODE and NNODES ask for: 0 if this one is enough, or torchrun has started it."""
    # Cluster schedulers set WORLD_SIZE and RANK for whole machines, so only LOCAL_RANK tells that torchrun has run.
    if "LOCAL_RANK" in os.environ:
        return 0
    processes = count("NPROC_PER_NODE") * count("NNODES")
    return processes if processes > 1 else 0


def world_size() -> int:
    return processes_to_launch() or count("WORLD_SIZE")

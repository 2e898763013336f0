"""Start this command again, once per device, under torchrun."""

import logging
import os
from collections.abc import Sequence

from rlft.arguments.world import count
from rlft.errors import RunError, UserError

MOST_THREADS = 8
# After a signal, a save takes as long as it needs. Ranks that hang end by --ddp_timeout.
SHUTDOWN_SECONDS = 20 * 86_400


def torchrun_flags() -> list[str]:
    nodes, node = count("NNODES"), count("NODE_RANK", default=0, at_least=0)
    address, port = os.environ.get("MASTER_ADDR"), count("MASTER_PORT", default=29500)
    if node >= nodes:
        raise UserError(f"NODE_RANK is {node}, but with NNODES={nodes} it runs from 0 to {nodes - 1}.")
    if nodes > 1 and not (address and os.environ.get("NODE_RANK")):
        raise UserError(f"NNODES={nodes} also needs NODE_RANK (from 0) and MASTER_ADDR (the address of node 0).")
    flags = [f"--nproc-per-node={count('NPROC_PER_NODE')}"]
    if nodes == 1 and not os.environ.get("MASTER_PORT"):
        return [*flags, "--standalone", "--local-addr=127.0.0.1"]  # takes a free port, so that runs do not collide
    address = address or "127.0.0.1"
    return [*flags, f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]


def launch(words: Sequence[str]) -> int:
    """Run `rlft WORDS...` on every rank of this machine, and return the exit status of the first that failed."""
    flags = torchrun_flags()
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SHUTDOWN_SECONDS))
    # torchrun would give each rank one thread, and an offloaded optimizer runs on them.
    threads = min(MOST_THREADS, (os.cpu_count() or 1) // count("NPROC_PER_NODE"))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))

    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # A rank that fails says why itself; torchrun would bury that under its own report.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args([*flags, "--module", "--", "rlft_cli", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RunError(f"Rank {rank} was killed by {failure.signal_name()}.") from None
        return failure.exitcode
    except SignalException as stop:
        return 128 + stop.sigval
    except DistError as error:
        raise RunError(f"The nodes could not meet. Check MASTER_ADDR and MASTER_PORT. {error}") from None
    return 0

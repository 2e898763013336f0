"""Save a run that a signal or an error stops, and say how to go on."""

import logging
import os
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlft.arguments.offline import OfflineArguments, SFTArguments
from rlft.arguments.rlhf import RLHFArguments
from rlft.arguments.world import count, world_size
from rlft.checkpoints.saved import ARGS, checkpoints_in, flaw
from rlft.errors import CollectiveError, RunError, UserError
from rlft.run.checkpoint import Checkpoints
from rlft.run.progress import Progress
from rlft.runtime.signals import Interrupted

logger = logging.getLogger(__name__)


@contextmanager
def saved_on_stop(checkpoints: Checkpoints, progress: Callable[[], Progress]) -> Iterator[None]:
    """Errors and signals reach all ranks at one point, before a step changes the weights. That step is taken again."""
    with checkpoints.mesh.signals.handled():
        try:
            yield
        except (RunError, UserError, Interrupted) as stop:
            if not isinstance(stop, CollectiveError):  # saving needs every rank
                _save(checkpoints, progress())
            saved = checkpoints_in(checkpoints.folder)
            if step := next((step for step in reversed(saved) if not flaw(saved[step])), None):
                command = resume_command(checkpoints.args, saved[step])
                logger.info("The run is saved up to step %d. To go on:\n  %s", step, command)
            if not isinstance(stop, Interrupted):
                raise
            raise (KeyboardInterrupt() if stop.number == signal.SIGINT else SystemExit(128 + stop.number)) from None


def _save(checkpoints: Checkpoints, progress: Progress) -> None:
    if not progress.step:
        logger.info("No step had finished, so there is nothing to save.")
    elif not checkpoints.has_failed:
        try:
            checkpoints.save(progress, resumable=True)
        except RunError as error:  # what stopped the run is still to be reported
            logger.warning("%s", error)


def resume_command(args: RLHFArguments | OfflineArguments, checkpoint: Path) -> str:
    """It names the saved options and does not repeat the command line, which may hold a key."""
    if isinstance(args, RLHFArguments) and any(map(callable, (*args.reward.reward_funcs, *args.turns.tools))):
        return f"call rlft.rlhf again, with resume_from_checkpoint={str(checkpoint)!r}"
    ranks, command = world_size(), "sft" if isinstance(args, SFTArguments) else "rlhf"
    per_node = ranks // count("GROUP_WORLD_SIZE")  # the machines; vLLM on a CPU overwrites LOCAL_WORLD_SIZE
    variables = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES",) if name in os.environ}
    if ranks > 1:
        variables["NPROC_PER_NODE"] = str(per_node)
    if ranks > per_node:
        variables["NNODES"] = str(ranks // per_node)
        variables |= {name: os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")} | {"NODE_RANK": "0"}
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    words += ["rlft", command, shlex.join([str(checkpoint.parent / ARGS), "--resume_from_checkpoint", str(checkpoint)])]
    return " ".join(words) + "  # on each machine, with its own NODE_RANK" * (ranks > per_node)

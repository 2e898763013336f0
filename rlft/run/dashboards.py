"""Send metrics to TensorBoard, Weights & Biases or SwanLab."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rlft.arguments.output import OutputArguments
from rlft.arguments.training import TrainingArguments
from rlft.errors import UserError
from rlft.model.overrides import overridden
from rlft.run.folder import describe

Dashboard = Callable[[dict[str, float], int], None]


def check_dashboards(args: OutputArguments) -> None:
    if missing := [name for name in args.report_to if name != "none" and not find_spec(name)]:
        raise UserError(f"--report_to {missing[0]} is not installed. Run: pip install {' '.join(missing)}")


def tensorboard(folder: Path, closing: ExitStack, first_step: int) -> Dashboard:
    from torch.utils.tensorboard import SummaryWriter

    stale_from = first_step + 1 if first_step else 0  # hides what an earlier attempt logged after its checkpoint
    writer = closing.enter_context(SummaryWriter(folder / "runs", purge_step=stale_from, flush_secs=10))

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return log


def hosted(library: str, args: TrainingArguments, folder: Path, closing: ExitStack) -> Dashboard:
    """wandb and swanlab share these calls. Each reads its project and login from its own environment variables.

    Both would upload the command line, which may hold a key.
    """
    module = importlib.import_module(library)
    if library == "wandb":
        options = {"dir": str(folder)}
    else:
        options = {"log_dir": str(folder / "swanlog"), "settings": module.Settings(probe={"runtime": False})}
    try:
        with overridden([(sys, "argv", sys.argv[:1])]):
            module.init(name=args.output.run_name or str(folder), config=describe(args), **options)
    except Exception as error:
        raise UserError(f"--report_to {library} could not start: {error}") from error
    closing.callback(module.finish)
    return lambda metrics, step: module.log(metrics, step=step)

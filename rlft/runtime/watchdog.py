"""End this process when another rank or the launcher is gone. A rank that waits on its GPU would never notice."""

import math
import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from rlft.console import as_text
from rlft.errors import RunError, UserError

BEAT_SECONDS = 0.5
GRACE_SECONDS = 15  # for the ranks that share an error to report it themselves
# A dead process closes its sockets at once. This is for a machine that vanishes or freezes.
SILENCE = timedelta(minutes=5)


@contextmanager
def watchdog(timeout: timedelta) -> Iterator[None]:
    """All ranks enter together, and each waits at the end until the others have left too."""
    group = dist.new_group(backend="gloo", timeout=min(timeout, SILENCE))
    left, failed = threading.Event(), threading.Event()
    # torchrun gives each rank a session of its own, so nothing else ends them if it is killed.
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    thread = threading.Thread(target=_watch, args=(group, launcher, left, failed), daemon=True)
    thread.start()
    try:
        yield
    except BaseException as error:
        failed.set()
        left.set()
        thread.join(GRACE_SECONDS / 3)
        if thread.is_alive():  # the error is this rank's alone, and torchrun may end it before it is reported
            cause = error if isinstance(error, RunError | UserError) else traceback.format_exc()
            say(f"Error on rank {group.rank()}: {cause}")
        raise
    finally:
        left.set()
        thread.join()
        dist.destroy_process_group(group)


def _watch(group: dist.ProcessGroup, launcher: int | None, left: threading.Event, failed: threading.Event) -> None:
    deadline, problem = math.inf, "another rank failed"
    while time.monotonic() < deadline:
        if launcher not in (None, os.getppid()):
            problem = "its launcher is gone"
            break
        counts = torch.tensor([left.is_set(), failed.is_set()], dtype=torch.long)
        try:
            dist.all_reduce(counts, group=group)
        except RuntimeError:
            problem = "another rank died or stopped answering"
            break
        if counts[0] == group.size():
            return
        if counts[1]:  # only a failure starts the clock: a healthy process may be paused for any time
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        left.wait(BEAT_SECONDS)
    if not left.is_set():
        say(f"Error: rank {group.rank()} stops, because {problem}. Go on with --resume_from_checkpoint auto.")
        os._exit(1)


def say(message: str) -> None:
    with suppress(OSError):
        os.write(2, as_text(f"{message}\n").encode())

"""The processes of a run, and what they exchange. With one process every exchange is the identity."""

import itertools
import json
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from threading import Timer
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
from torch import Tensor

from rlft.arguments.distributed import Layout
from rlft.arguments.world import world_size
from rlft.errors import CollectiveError, RunError, ServerLost, UserError
from rlft.runtime.signals import Interrupted, Signals
from rlft.runtime.watchdog import say, watchdog

T = TypeVar("T")
# The errors that all ranks raise together. Of several, the first kind wins: a lost server alone may come back.
_SHARED = (UserError, RunError, ServerLost)
_JOINS = itertools.count()
QUIET_SECONDS = 60  # that a failed rank waits for the others before it tells why
NO_LIMIT = timedelta(days=20)  # about the most milliseconds that fit in 32 bits


@dataclass(frozen=True)
class Mesh:
    device: torch.device = torch.device("cpu")
    layout: Layout = Layout()
    rank: int = 0
    size: int = 1
    host: dist.ProcessGroup | None = None  # for tensors on the CPU
    timeout: timedelta = NO_LIMIT
    signals: Signals = field(default_factory=Signals)

    @classmethod
    @contextmanager
    def join(cls, device: torch.device, layout: Layout, patience: int) -> Iterator["Mesh"]:
        """A process group that the caller has set up is used, and left standing."""
        size, timeout = world_size(), timedelta(seconds=patience)
        with ExitStack() as leaving:
            if (size > 1 or layout.sharded) and not dist.is_initialized():
                on_gpus = "cuda:nccl,cpu:gloo" if layout.offload else "nccl"  # TRL clips offloaded gradients in place
                _start_group(on_gpus if device.type == "cuda" else "gloo", size, timeout)
                leaving.callback(lambda: dist.is_initialized() and dist.destroy_process_group())  # vLLM may be first
            if size == 1:
                yield cls(device, layout)
                return
            host = dist.new_group(backend="gloo", timeout=timeout)
            leaving.callback(dist.destroy_process_group, host)
            leaving.enter_context(watchdog(timeout))
            mesh = cls(device, layout, dist.get_rank(), size, host, timeout)
            # NCCL allocates at its first collective, and cannot take memory that torch has cached by then.
            mesh.sum(torch.zeros(1, device=device)).item()
            yield mesh

    @classmethod
    def prepared(cls, prepare: Callable[[], T], patience: int) -> T:
        """Call `prepare`, which may download, before the run's own `join`. The ranks wait for the slowest one."""
        with cls.join(torch.device("cpu"), Layout(), patience) as mesh:
            return mesh.together(prepare, stoppable=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def split(self, **sizes: int) -> dict[str, "Mesh"]:
        """Lay the ranks out along named axes, the last of which joins neighbours. Returns this rank's line along each.

        One size may be -1. A line exchanges data like a whole mesh, on the CPU.
        """
        grid, lines = np.arange(self.size).reshape(tuple(sizes.values())), {}
        for axis, name in enumerate(sizes):
            every_line = np.moveaxis(grid, axis, -1).reshape(-1, size := grid.shape[axis]).tolist()
            host = dist.new_subgroups_by_enumeration(every_line, backend="gloo")[0] if size > 1 else None
            lines[name] = replace(self, rank=host.rank() if host else 0, size=size, host=host)
        return lines

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of `items`. The parts, in rank order, make up the whole."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over ranks, in place."""
        if self.size > 1:
            with _reaching_the_others():
                dist.all_reduce(tensor, group=self.host if tensor.is_cpu else None)
        return tensor

    def gather(self, items: list[Any]) -> list[Any]:
        """Every rank's JSON-able items, joined in rank order."""
        if self.size == 1:
            return items
        text = _as_tensor(json.dumps(items, default=str).encode())
        sizes = self.sum(torch.zeros(self.size, dtype=torch.long).index_fill_(0, torch.tensor(self.rank), len(text)))
        texts = [text.new_empty(int(sizes.max())) for _ in sizes]
        with _reaching_the_others():
            dist.all_gather(texts, torch.nn.functional.pad(text, (0, len(texts[0]) - len(text))), group=self.host)
        return [item for text, size in zip(texts, sizes, strict=True) for item in json.loads(_as_bytes(text[:size]))]

    def gather_on_main(self, items: list[Any]) -> list[Any]:
        """As `gather`, but the other ranks get nothing."""
        if self.size == 1:
            return items
        parts = self._all_to_all([json.dumps(items, default=str).encode(), *[b"[]"] * (self.size - 1)])
        return [item for part in parts for item in json.loads(part)]

    def exchange(self, outgoing: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Send each rank its own arrays. Returns all that this rank was sent, by their names."""
        if self.size == 1:
            return outgoing[0]
        parts = self._all_to_all([safetensors.numpy.save(arrays) for arrays in outgoing])
        return {name: array for part in parts for name, array in safetensors.numpy.load(part).items()}

    def _all_to_all(self, outgoing: list[bytes]) -> list[bytes]:
        sent, sizes = torch.tensor(list(map(len, outgoing))), torch.empty(self.size, dtype=torch.long)
        with _reaching_the_others():
            dist.all_to_all_single(sizes, sent, group=self.host)
            data = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(data, _as_tensor(b"".join(outgoing)), sizes.tolist(), sent.tolist(), self.host)
        return list(map(_as_bytes, data.split(sizes.tolist())))

    def together(self, work: Callable[[], T], alone: bool = False, stoppable: bool = True) -> T:
        """Call `work` on every rank. An error or a signal on one is raised on all, so that they can save together.

        Work that is `alone` has no collective and harms no weights if it is broken off, which a signal then does.
        Work that is not `stoppable`, such as a save, is not ended by a signal or by --ddp_timeout.
        """
        with nullcontext() if stoppable else self.patient():
            return self._together(work, alone, stoppable)

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Wait without a limit, for ranks that read or write files. The watchdog still notices one that dies."""
        groups = [group for group in (self.host, dist.group.WORLD) if group and self.size > 1]
        for group in groups:
            group.set_timeout(NO_LIMIT)
        try:
            yield
        finally:
            for group in groups:
                group.set_timeout(self.timeout)

    def _together(self, work: Callable[[], T], alone: bool, stoppable: bool) -> T:
        failure: Exception | None = None
        try:
            result = self.signals.interruptible(work) if alone else work()
        except Interrupted:
            pass
        except CollectiveError:
            raise
        except (RunError, UserError) as error:
            failure = error
        except Exception as error:
            if not alone:  # the others may be waiting inside `work`
                raise
            traceback.print_exc()
            failure = RunError(f"{type(error).__name__}: {error}")
        reports = self._reports(failure)
        if failure and not isinstance(failure, ServerLost):
            raise failure
        for kind, message in sorted(report for report, _ in reports if report):
            raise _SHARED[kind](message)
        if stoppable and (number := max(number for _, number in reports)):
            raise Interrupted(number)
        return result

    def _reports(self, failure: Exception | None) -> list[Any]:
        """Each rank's error and signal. The others may be stuck in a collective that a failed rank has left."""
        telling = Timer(QUIET_SECONDS, say, [f"Rank {self.rank} waits for the others to stop too: {failure}"])
        if failure:
            telling.start()
        try:
            kind = max((place for place, kind in enumerate(_SHARED) if isinstance(failure, kind)), default=None)
            return self.gather([(failure and (kind, str(failure)), self.signals.received)])
        finally:
            telling.cancel()

    @contextmanager
    def entered(self, context: AbstractContextManager[T]) -> Iterator[T]:
        """Enter and leave `context` together."""
        with ExitStack() as stack:
            yield self.together(partial(stack.enter_context, context))
            self.together(stack.close)

    def heed_signals(self) -> None:
        self.together(lambda: None)

    def on_main(self, work: Callable[[], Any]) -> Any:
        """The first rank's JSON-able result, or its error, on every rank."""
        return self.gather(self.together(lambda: [work()] if self.is_main else [], stoppable=False))[0]


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _start_group(backend: str, size: int, timeout: timedelta) -> None:
    with _reaching_the_others():
        store, rank, _ = _meet() if size > 1 else (dist.HashStore(), 0, 1)
        # The store outlives a group, and still holds the addresses of an earlier run in this process.
        store = dist.PrefixStore(f"rlft/{next(_JOINS)}", store)
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # or each algorithm would allocate when it is first used
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@cache
def _meet() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))


@contextmanager
def _reaching_the_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("Exception raised from")[0].strip()  # NCCL's is last, ahead of the C++ frames
        raise CollectiveError(
            f"An exchange with the other ranks failed, or took longer than --ddp_timeout: {cause}\n"
            "Go on with --resume_from_checkpoint auto."
        ) from error

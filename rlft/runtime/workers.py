"""Two places to call a function under a time limit: a child process, which can be killed, or this process."""

import faulthandler
import fcntl
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rlft.console import log_to_terminal
from rlft.plugins import describe, swift_stand_in

START_SECONDS = 600  # a reward may load a model of its own
_GRACE_SECONDS = 30
_QUEUE_SECONDS = 0.25  # that a call waits for a free process before it starts another


class Failed(Exception):
    """A call gave no result. `index` is the completion at fault, if that is known."""

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem, index)
        self.problem, self.index = problem, index


class Stuck(Failed):
    """A call passed its time limit."""


class NotStarted(Failed):
    """What was to be called could not be built."""


def _stuck(seconds: float) -> Stuck:
    return Stuck(f"did not finish in {seconds:g} s")


def in_background(function: Callable, *args: Any) -> Future:
    """Like an executor's `submit`, on a thread that the interpreter does not wait for at exit."""
    future: Future = Future()
    future.set_running_or_notify_cancel()  # a thread cannot be cancelled
    torch = sys.modules.get("torch")  # slow to import, and only matters if it is in use
    gpu = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0

    def run() -> None:
        try:
            if torch and gpu:  # a new thread starts on GPU 0, whatever this rank's is
                torch.cuda.set_device(gpu)
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(function: Callable, *columns: Iterable) -> list:
    """Like `map`, with a thread for each call."""
    return [future.result() for future in [in_background(function, *args) for args in zip(*columns, strict=False)]]


def result_within(future: Future, seconds: float) -> Any:
    """A late coroutine is cancelled. A thread can only be left behind."""
    if not wait([future], seconds).done:
        future.cancel()
        raise _stuck(seconds)
    return future.result()


def _attempt(function: Callable, *args: Any) -> Any:
    try:
        return function(*args)
    except Failed:
        raise
    except (Exception, SystemExit) as error:
        raise Failed(f"raised {describe(error)}") from error


class Worker:
    """Holds `build(*args)` in a child process and calls it there, on that process's main thread.

    The child and whatever it starts die with this process, however that ends. A killed child restarts on the next call.
    """

    def __init__(self, build: Callable, *args: Any, exit_seconds: float = 2.0) -> None:
        self._recipe, self._exit_seconds = (build, args), exit_seconds
        self._closed = self._idle = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        watchdog, held = os.pipe()
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve(*map(int, sys.argv[1:]))"
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", code, str(theirs.fileno()), str(watchdog)],
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs.fileno(), watchdog),
            start_new_session=True,  # one group to kill, and Ctrl-C is left to the trainer
        )
        theirs.close()
        os.close(watchdog)
        self._kill = weakref.finalize(self, _kill_group, self._process, held, os.getpid())
        self._connection.send(self._recipe)
        self._ready = self._idle = False

    def wait_until_ready(self) -> None:
        if self._closed:
            raise NotStarted("was closed")
        if not self._kill.alive:
            self._start()
        if not self._ready:
            try:
                self._receive(START_SECONDS)
            except Failed as failure:
                self._kill()
                raise NotStarted(failure.problem) from None
            self._ready = True

    def call(self, payload: Any, seconds: float) -> Any:
        self.wait_until_ready()
        self._idle = False
        with suppress(ConnectionError):  # a dead child is reported below
            self._connection.send(payload)
        return self._receive(seconds)

    def _receive(self, seconds: float) -> Any:
        try:
            if not self._connection.poll(seconds):
                self._kill()
                raise _stuck(seconds)
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            self._kill()
            raise Failed(f"ended its process (exit status {self._process.returncode})") from None
        self._idle = True
        if isinstance(result, Failed):
            raise result
        return result

    def close(self) -> None:
        """An idle child gets a moment to flush its files and run its exit handlers."""
        self._closed = True
        if self._idle and self._kill.alive:
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._exit_seconds)
        self._kill()


class WorkerPool:
    """Up to `size` equal workers, each started when it is first needed."""

    def __init__(self, size: int, build: Callable, *args: Any, **options: Any) -> None:
        self._size, self._new_worker = size, partial(Worker, build, *args, **options)
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._growing = threading.Lock()

    def at_least(self, count: int) -> list[Worker]:
        """All workers, once this many are started or the pool is full."""
        with self._growing:
            while len(self._workers) < min(count, self._size):
                self._workers.append(self._new_worker())
                self._idle.put(self._workers[-1])
            return list(self._workers)

    def call(self, payload: Any, seconds: float) -> Any:
        """On any free worker. Quick calls never need a second one."""
        try:
            worker = self._idle.get(timeout=_QUEUE_SECONDS)
        except queue.Empty:
            self.at_least(len(self._workers) + 1)
            worker = self._idle.get()
        try:
            return worker.call(payload, seconds)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


def _kill_group(process: subprocess.Popen, watchdog: int, owner: int) -> None:
    if os.getpid() == owner:  # a fork inherits the finalizer
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    os.close(watchdog)


def serve(channel: int, watchdog: int) -> None:
    """The child's side of a Worker."""
    # When the parent's end of that pipe closes, the kernel sends SIGIO to this process group. That signal's
    # default action ends a process even if it is stuck in C code, where no Python handler or thread would run.
    fcntl.fcntl(watchdog, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(watchdog, fcntl.F_SETFL, os.O_ASYNC)
    # A scheduler may send SIGTERM to every process of a job. The trainer then still needs its rewards to finish a step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    log_to_terminal()
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    with swift_stand_in(), suppress(EOFError, ConnectionError):
        build, args = connection.recv()
        function = _outcome(build, *args)
        connection.send(function if isinstance(function, Failed) else None)
        while not isinstance(function, Failed):
            connection.send(_outcome(function, connection.recv()))


def _outcome(function: Callable, *args: Any) -> Any:
    try:
        return _attempt(function, *args)
    except Failed as failure:
        return failure


class InProcess:
    """Holds `build(*args)` in this process, so that it shares the caller's objects."""

    def __init__(self, build: Callable, *args: Any) -> None:
        with swift_stand_in():
            self._function = _attempt(build, *args)

    def wait_until_ready(self) -> None:
        pass

    def call(self, payload: Any, seconds: float) -> Any:
        if seconds == math.inf:
            return _attempt(self._function, payload)
        with _last_resort(seconds + _GRACE_SECONDS):
            if threading.current_thread() is threading.main_thread():
                return _interruptible(lambda: _attempt(self._function, payload), seconds)
            return result_within(in_background(_attempt, self._function, payload), seconds)

    def close(self) -> None:
        self._function.close()


class _Interrupt(BaseException):
    """Passes through a reward's own `except Exception`."""


def _interruptible(function: Callable[[], Any], seconds: float) -> Any:
    """Call on the main thread. The signal is not SIGALRM, which rewards such as math-verify use themselves."""
    done, deadline = threading.Event(), time.monotonic() + seconds

    def interrupt(*_: Any) -> None:
        if not done.is_set() and time.monotonic() >= deadline:
            raise _Interrupt

    def watch(thread: int) -> None:
        while not done.wait(max(0.1, deadline - time.monotonic())):  # again and again, to get past a bare `except`
            signal.pthread_kill(thread, signal.SIGURG)

    previous = signal.signal(signal.SIGURG, interrupt)
    in_background(watch, threading.get_ident())
    try:
        return function()
    except _Interrupt:
        raise _stuck(seconds) from None
    finally:
        done.set()
        signal.signal(signal.SIGURG, previous)


_watching = threading.Lock()


@contextmanager
def _last_resort(seconds: float) -> Iterator[None]:
    """Code that never releases the GIL stops every Python thread. This C watchdog then prints the stacks and exits."""
    with ExitStack() as leaving:
        if _watching.acquire(blocking=False):  # there is one per process
            leaving.callback(_watching.release)
            leaving.callback(faulthandler.cancel_dump_traceback_later)
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        yield

"""Turn Ctrl-C, SIGTERM and SIGHUP into a request to stop, which the run honours at a point where it can be saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")
STOPPING = threading.Event()  # set once a signal has asked the run to save and stop
ECHO_SECONDS = 1  # a launcher may pass on a Ctrl-C that the terminal has already sent


class Interrupted(BaseException):
    """Passes through an engine's or a reward's `except Exception`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the first signal's number
        self._received_at = 0.0
        self._interrupting = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Python gives signals to the main thread alone, so on another one they stay the program's own."""
        with ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():
                restoring.callback(STOPPING.clear)
                hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup ignores it
                for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
                    restoring.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            yield

    def interruptible(self, work: Callable[[], T]) -> T:
        """Call `work`, which a signal may break off at any point."""
        try:
            self._interrupting = True
            if self.received:
                raise Interrupted(self.received)
            return work()
        finally:
            self._interrupting = False

    def _receive(self, number: int, _: object) -> None:
        if self.received:
            if number == signal.SIGINT and time.monotonic() > self._received_at + ECHO_SECONDS:
                raise KeyboardInterrupt
            return
        self.received, self._received_at = number, time.monotonic()
        STOPPING.set()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with suppress(OSError):  # print() could be in the middle of a line, and is not reentrant
                os.write(2, b"\nStopping as soon as the run is saved. Ctrl-C again quits without saving.\n")
        if self._interrupting:
            self._interrupting = False
            raise Interrupted(number)

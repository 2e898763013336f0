"""Calls users' functions and coroutines under a time limit, from many threads at once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import Any

from rlft.runtime.workers import in_background


class TimedOut(Exception):
    """Not a TimeoutError, which the user's code may raise itself."""


class Waiter:
    """All coroutines share one event loop for the whole run, since their connections and locks belong to it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        in_background(self._serve)

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """A coroutine that is late is cancelled. A thread can only be left behind."""
        future = in_background(function)
        if not wait([future], seconds).done:
            raise TimedOut
        if inspect.isawaitable(result := future.result()):
            future = asyncio.run_coroutine_threadsafe(_without_exit(result), self._loop)
            if not wait([future], seconds).done:
                future.cancel()
                raise TimedOut
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()


async def _without_exit(awaitable: Awaitable) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop
        raise RuntimeError(f"exit({error.code!r}) was called") from error

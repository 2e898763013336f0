"""An event loop on a thread of its own, for use from other threads."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from rlft.runtime.workers import in_background, result_within


class EventLoop:
    """It lasts for a whole run, since the connections and locks of coroutines belong to their loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._serving = in_background(self._serve)

    def start(self, awaitables: Iterable[Awaitable]) -> list[Future]:
        """On return, each has run up to its first wait."""

        async def start_all() -> list[Future]:  # from here, each would wake the loop's thread
            futures = list(map(self._submit, awaitables))
            await asyncio.wrap_future(self._submit(asyncio.sleep(0)))
            return futures

        return self._submit(start_all()).result()

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Call a user's function or coroutine. Raises `Stuck` if it takes longer."""
        result = result_within(in_background(function), seconds)
        return result_within(self._submit(result), seconds) if inspect.isawaitable(result) else result

    def close(self, seconds: float = 0) -> None:
        """Cancel what still runs, and give it this long to clean up."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        wait([self._serving], seconds)

    def _submit(self, awaitable: Awaitable) -> Future:
        return asyncio.run_coroutine_threadsafe(_without_exit(awaitable), self._loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # which cancels the tasks that are left
            self._loop.run_forever()


async def _without_exit(awaitable: Awaitable) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop
        raise RuntimeError(f"exit({error.code!r}) was called") from error

"""Who may use the engine, and when."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


class Gate:
    """Requests at one temperature sample together, since the workers hold it. An update is alone. Nobody overtakes."""

    def __init__(self, set_temperature: Callable[[float], Awaitable[None]]) -> None:
        self._set_temperature = set_temperature
        self._temperature: float | None = 1.0
        self._queue, self._idle, self._running = asyncio.Lock(), asyncio.Event(), 0
        self._idle.set()

    @asynccontextmanager
    async def sampling(self, temperature: float) -> AsyncIterator[None]:
        async with self._queue:
            if temperature != self._temperature:
                await self._idle.wait()
                self._temperature = None  # unknown, if this request is cancelled now
                await self._set_temperature(temperature)
                self._temperature = temperature
            self._running += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._queue:
            await self._idle.wait()
            yield

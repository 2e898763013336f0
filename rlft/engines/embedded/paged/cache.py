"""Which pages hold which tokens. Contexts share the whole pages of a common prefix, and outlast their requests."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from rlft.engines.embedded.paged.pool import NO_PAGE, PagePool, StatePool

_ID = np.dtype(np.int32)
_KEY = attrgetter("key")


@dataclass(eq=False)
class Context:
    """What the model has read of one sample."""

    key: bytes  # its first ids, by which it is found
    length: int  # counts the tokens that the device has yet to finish
    pages: dict[PagePool, list[int]]  # NO_PAGE where a window has moved on


def key_of(token_ids: Sequence[int]) -> bytes:
    return np.array(token_ids, _ID).tobytes()


class Cache:
    """It grows on demand up to `budget` bytes. Then idle contexts make room, the oldest first."""

    def __init__(self, pools: Sequence[PagePool], budget: int) -> None:
        self.pools, self.budget = pools, budget
        self.has_state = any(isinstance(pool, StatePool) for pool in pools)
        self._sorted: list[Context] = []  # by key, so the longest match is a neighbour
        self._idle: dict[Context, None] = {}

    def match(self, key: bytes, unwritten: Container[Context]) -> tuple[Context | None, int]:
        """The context from which most of these ids can be taken, and how many.

        A part of a page must be copied, so from a context that is still `unwritten` it is only taken as the key's end.
        """
        place, ids = bisect_right(self._sorted, key, key=_KEY), np.frombuffer(key, _ID)
        best: tuple[Context | None, int] = None, 0
        for context in self._sorted[max(place - 1, 0) : place + 1]:
            known = np.frombuffer(context.key, _ID)[: len(ids)]
            length = int(np.append(known != ids[: len(known)], True).argmax())
            if context in unwritten and length < len(ids):
                length -= length % max(pool.page_tokens for pool in self.pools)
            if length > best[1] and self._can_resume(context, length):
                best = context, length
        return best

    def _can_resume(self, context: Context, length: int) -> bool:
        if self.has_state and length != context.length:
            return False
        return all(NO_PAGE not in pages[pool.first_visible(length) :] for pool, pages in context.pages.items())

    def fork(self, key: bytes, source: Context | None, length: int, copies: dict[PagePool, dict[int, int]]) -> Context:
        """A context for `key` that has the first `length` tokens of `source`, once the caller has made `copies`."""
        context = Context(key, length, {pool: [] for pool in self.pools})
        for pool, pages in source.pages.items() if source else ():
            whole, rest = divmod(length, pool.page_tokens)
            context.pages[pool] = pool.share(pages[:whole])
            if rest:
                context.pages[pool].append(page := pool.take())
                copies[pool][page] = copies[pool].get(pages[whole], pages[whole])
        insort(self._sorted, context, key=_KEY)
        if source and source in self._idle and source.length == length:  # its conversation has gone on
            self.drop(source)
        return context

    def missing(self, context: Context, length: int) -> dict[PagePool, int]:
        return {pool: pool.pages_for(length) - len(pages) for pool, pages in context.pages.items()}

    def extend(self, context: Context, length: int) -> None:
        for pool, count in self.missing(context, length).items():
            context.pages[pool] += [pool.take() for _ in range(count)]

    def slide(self, context: Context, position: int) -> None:
        """Free the pages that no token from this position on will read."""
        for pool, pages in context.pages.items():
            if (first := pool.first_visible(position)) and pages[first - 1]:
                pool.release(pages[:first])
                pages[:first] = [NO_PAGE] * first

    def keep(self, context: Context, token_ids: Sequence[int]) -> None:
        """Hold these tokens of a context that nothing uses, for a later request that starts with them."""
        self._unlist(context)
        context.key, context.length = key_of(token_ids), len(token_ids)
        for pool, pages in context.pages.items():
            pool.release(pages[pool.pages_for(context.length) :])
            del pages[pool.pages_for(context.length) :]
        insort(self._sorted, context, key=_KEY)
        self._idle[context] = None

    def drop(self, context: Context) -> None:
        self._unlist(context)
        self._idle.pop(context, None)
        for pool, pages in context.pages.items():
            pool.release(pages)

    def make_room(self, pages: dict[PagePool, int], spare: Context | None = None) -> bool:
        """Drop idle contexts, except one to `spare`, until these pages fit. Returns whether they do."""
        while not self._fits(pages):
            if not (oldest := next((each for each in self._idle if each is not spare), None)):
                return False
            self.drop(oldest)
        return True

    def allocate(self, coming: int) -> None:
        """Give memory to every page that was handed out.

        Growing costs a copy and new graphs, so it also provides for some of the `coming` tokens.
        """
        for pool in self.pools:
            if (needed := len(pool.users)) > pool.capacity:
                left = max(self.budget - sum(each.bytes_after() for each in self.pools), 0)
                share = left // max(len(self.pools) - self.has_state, 1) // pool.page_bytes
                more = min(max(pool.pages_for(coming), needed // 4), (1 if pool.window else 7) * needed)
                pool.resize(needed + min(more, share))

    def _fits(self, pages: dict[PagePool, int]) -> bool:
        sizes = {pool: pool.bytes_after(pages[pool]) for pool in self.pools}
        growing = [pool for pool in self.pools if sizes[pool] > pool.bytes_after()]
        # A pool never shrinks, and states are all taken at the start. So they must leave room for the keys to come.
        if any(isinstance(pool, StatePool) and sizes[pool] > self.budget / 2 for pool in growing):
            return False
        return not growing or sum(sizes.values()) <= self.budget

    def _unlist(self, context: Context) -> None:
        del self._sorted[self._sorted.index(context, bisect_left(self._sorted, context.key, key=_KEY))]

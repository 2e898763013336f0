"""Continuous batching: which samples run, which wait, and which give up their pages."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from rlft.engines.embedded.generation import Generation, Progress
from rlft.engines.embedded.paged.batch import TokenSpan
from rlft.engines.embedded.paged.cache import Cache, Context, key_of
from rlft.engines.embedded.paged.pool import AttentionPool, PagePool
from rlft.engines.embedded.paged.runner import Runner

Copies = dict[PagePool, dict[int, int]]  # each target page's source


class Scheduler:
    """A sample's context holds all its tokens but the last, which its first decoding step reads.

    With multi-step scheduling, the next steps are launched before the last ones' tokens are read. So the device never
    waits for the host, and the host learns late that a sample has stopped. On the device it is idle from then on.
    """

    def __init__(self, runner: Runner, budget: int) -> None:
        self.runner, self.cache = runner, Cache(runner.model.pools, budget)
        self.running: dict[Generation, Context] = {}  # in order of admission
        self._launched: Callable[[], Progress] = list

    def advance(self, unfinished: Sequence[Generation]) -> Progress:
        self._retire()
        if self._reserve():
            waiting = deque(each for each in unfinished if each not in self.running)
            while self._admit(waiting):
                pass
        self._allocate()
        going = [(each, context) for each, context in self.running.items() if context.length + 1 < each.limit]
        going.sort(key=lambda pair: pair[0].request.order)  # a group's samples attend together if they are adjacent
        launched = self.runner.decode(going) if going else list
        for each, context in going:
            context.length = self._reach(each, context.length)
        if self.runner.steps > 1:
            launched, self._launched = self._launched, launched
        return [progress for progress in launched() if not progress[0].finish_reason]

    def evict(self) -> None:
        """Free the newest sample's pages. It waits, and is later read again like a prompt."""
        self.cache.drop(self.running.popitem()[1])

    def _reach(self, generation: Generation, length: int) -> int:
        """How long its context is after the next steps."""
        return min(length + self.runner.steps, generation.limit - 1)

    def _retire(self) -> None:
        for each in [each for each in self.running if each.finish_reason]:
            if each.met_stop_word and self.cache.has_state:  # which has gone past the word
                self.cache.drop(self.running.pop(each))
            else:
                self.cache.keep(self.running.pop(each), each.token_ids[:-1])

    def _reserve(self) -> bool:
        """Take pages for the next steps, and evict if need be. Returns whether all could stay."""
        count = len(self.running)
        for each, context in list(self.running.items()):
            if each not in self.running:
                break
            self.cache.slide(context, len(each.token_ids) - 1)
            length = self._reach(each, context.length)
            if any((missing := self.cache.missing(context, length)).values()):
                while each in self.running and not self.cache.make_room(missing) and len(self.running) > 1:
                    self.evict()
                if each in self.running:
                    self.cache.extend(context, length)
        return len(self.running) == count

    def _admit(self, waiting: deque[Generation]) -> bool:
        """Start the first samples, up to one prefill's worth of tokens. Returns whether there were any."""
        before: Copies = defaultdict(dict)
        after: Copies = defaultdict(dict)
        new: dict[Context, TokenSpan] = {}
        tokens = 0
        while waiting and len(self.running) < self.runner.most_rows:
            known = waiting[0].token_ids[:-1]
            source, length = self.cache.match(key := key_of(known), unwritten=new)
            if tokens and length < len(known) and tokens + len(known) - length > self.runner.prefill_tokens:
                break
            reach = self._reach(waiting[0], len(known))
            if not self.cache.make_room(self._needed(length, reach), spare=source) and self.running:
                break
            context = self.cache.fork(key, source, length, after if source in new else before)
            self.cache.extend(context, reach)
            new[context], context.length = TokenSpan(context, length, known[length:]), len(known)
            self.running[waiting.popleft()] = context
            tokens += len(known) - length
        if new:
            self._allocate()
            self.runner.copy(before)
            self.runner.prefill(list(new.values()))
            self.runner.copy(after)
        for context in new:
            self.cache.slide(context, context.length)
        return bool(new)

    def _allocate(self) -> None:
        self.cache.allocate(sum(each.limit - context.length for each, context in self.running.items()))

    def _needed(self, shared: int, length: int) -> dict[PagePool, int]:
        """A new sample's pages, and one more for each that runs, which would otherwise soon evict it."""
        own = {pool: pool.pages_for(length) - shared // pool.page_tokens for pool in self.cache.pools}
        return {pool: pages + isinstance(pool, AttentionPool) * len(self.running) for pool, pages in own.items()}

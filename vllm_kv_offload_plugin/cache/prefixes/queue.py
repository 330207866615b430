"""The requests that wait to run. Each is a known future hit on all that it shares with others."""

from itertools import count

from ..context import ReqContext
from ..keys import Keys
from .index import Index
from .tree import Run


class Queue:
    """Marks each one's path with its place, chunks that nobody has computed yet included."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._places = count(1)
        self._waiting: dict[ReqContext, tuple[int, Run]] = {}

    def join(self, keys: Keys, chunks: int, context: ReqContext, *, at_front: bool) -> None:
        if not chunks:
            return
        index, place = self._index, next(self._places) * (-1 if at_front else 1)
        tip = index.reach(index.root, keys, chunks)
        self._waiting[context] = place, tip
        for run in tip.path():
            if not run.waiters:
                run.waiters = {place: None}
                index.awaited_chunks += run.length
            elif at_front:
                run.waiters = {place: None, **run.waiters}
            else:
                run.waiters[place] = None
                continue
            index.rank(run)

    @property
    def chunks(self) -> int:
        """Those that the waiting requests contain, cached or not."""
        return self._index.awaited_chunks

    def cached_chunks(self) -> int:
        """What is kept, beside the running requests, for those that will mostly hit."""
        kept: dict[Run, int] = {}
        for _, tip in self._waiting.values():
            own = {r: r.length if r.unspilled or r.running else r.resident for r in tip.path()}
            if 2 * sum(own.values()) >= tip.end:
                kept |= own
        return sum(chunks for run, chunks in kept.items() if not run.running)

    def leave(self, context: ReqContext) -> None:
        if context not in self._waiting:
            return
        index, (place, tip) = self._index, self._waiting.pop(context)
        for run in tip.path():
            assert run.waiters
            del run.waiters[place]
            if not run.waiters:
                run.waiters = None
                index.awaited_chunks -= run.length
            if not run.users:
                index.rank(run)
        index.forget()

"""vLLM's own prefix cache, for a replay: it hands on its blocks in the order of a queue."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Device:
    """Blocks are the numbers of a trace. One request runs at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._dropped_first: OrderedDict[int, None] = OrderedDict()
        self._others: OrderedDict[int, None] = OrderedDict()
        self._running: Sequence[int] = ()

    def hit(self, blocks: Sequence[int]) -> int:
        first, others, running = self._dropped_first, self._others, self._running
        # Equal numbers mean equal prefixes, so what it shares with the running request is a prefix.
        both = range(min(len(blocks), len(running)))
        shared = bisect_left(both, True, key=lambda n: blocks[n] != running[n])
        rest = enumerate(blocks[shared:], shared)
        return next((n for n, b in rest if b not in others and b not in first), len(blocks))

    def holds(self, block: int) -> bool:
        return block in self._others or block in self._dropped_first

    def allocate(self, blocks: Sequence[int]) -> None:
        """The running request has grown to these."""
        first, others = self._dropped_first, self._others
        for block in blocks[len(self._running) :]:
            if others.pop(block, True):
                first.pop(block, None)
        self._running = blocks
        for _ in range(len(first) + len(others) - max(self.size - len(blocks), 0)):
            (first or others).popitem(last=False)

    def free(self) -> None:
        self._others.update(dict.fromkeys(reversed(self._running[: self.size])))
        self._running = ()

    def drop_first(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._others.pop(block, True):
                self._dropped_first[block] = None

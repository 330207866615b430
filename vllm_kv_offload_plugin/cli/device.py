"""vLLM's own prefix cache, for a replay: it hands on its blocks in the order of a queue."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Device:
    """Blocks are the numbers of a trace. One request runs at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._dropped_first: OrderedDict[int, None] = OrderedDict()
        self._others: OrderedDict[int, None] = OrderedDict()

    def hit(self, blocks: Sequence[int]) -> int:
        first, others = self._dropped_first, self._others
        misses = (n for n, block in enumerate(blocks) if block not in others and block not in first)
        return next(misses, len(blocks))

    def allocate(self, blocks: Sequence[int]) -> int:
        """Returns how many blocks are left free."""
        first, others = self._dropped_first, self._others
        for block in blocks:
            if others.pop(block, True):
                first.pop(block, None)
        free = max(self.size - len(blocks), 0)
        for _ in range(len(first) + len(others) - free):
            (first or others).popitem(last=False)
        return free

    def free(self, blocks: Sequence[int]) -> None:
        self._others.update(dict.fromkeys(reversed(blocks[: self.size])))

    def drop_first(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._others.pop(block, True):
                self._dropped_first[block] = None

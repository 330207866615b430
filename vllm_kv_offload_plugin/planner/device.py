"""vLLM's own prefix cache, for a replay: it hands on its blocks in the order of a queue."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class Device:
    """Blocks are the numbers of a trace."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._dropped_first: OrderedDict[int, None] = OrderedDict()
        self._others: OrderedDict[int, None] = OrderedDict()
        self._users: Counter[int] = Counter()

    def hit(self, blocks: Sequence[int]) -> int:
        first, others, used = self._dropped_first, self._others, self._users
        absent = (
            n for n, b in enumerate(blocks) if b not in others and b not in used and b not in first
        )
        return next(absent, len(blocks))

    def holds(self, block: int) -> bool:
        return block in self._others or block in self._dropped_first or block in self._users

    def free_beside(self, blocks: Iterable[int]) -> int:
        """How many blocks no request would hold, if these were held too."""
        return self.size - len(self._users) - len(set(blocks).difference(self._users))

    def allocate(self, blocks: Sequence[int]) -> None:
        """A request holds these too."""
        first, others = self._dropped_first, self._others
        for block in blocks:
            if others.pop(block, True):
                first.pop(block, None)
        self._users.update(blocks)
        for _ in range(len(first) + len(others) - max(self.size - len(self._users), 0)):
            (first or others).popitem(last=False)

    def free(self, blocks: Sequence[int]) -> None:
        users, others = self._users, self._others
        for block in reversed(blocks):
            if (count := users.pop(block)) > 1:
                users[block] = count - 1
            else:
                others[block] = None
        self.allocate(())  # A request may have been larger than the device.

    def drop_first(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._others.pop(block, True):
                self._dropped_first[block] = None

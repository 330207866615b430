"""The most hits that a cache which knew the future could have."""

import heapq
from collections import Counter

import numpy as np

from .trace import Trace


class Optimum:
    """Belady's rule: drop what is needed again last.

    A prefix is needed no later than its tail, so this leaves no holes. Blocks that are next needed
    by the same request are alike, and only their number is kept.
    """

    def __init__(self, trace: Trace) -> None:
        never = len(trace.requests)
        next_use = np.full(trace.unique_blocks, never)
        self._needed_again: list[list[tuple[int, int]]] = []
        for index in reversed(range(never)):
            blocks = np.frombuffer(trace.requests[index].blocks, np.int64)
            users = Counter(next_use[blocks].tolist())
            self._needed_again.append([item for item in users.items() if item[0] != never])
            next_use[blocks] = index
        self._needed_again.reverse()

    def hits(self, capacity: int) -> int:
        kept_for: Counter[int] = Counter()
        latest_first: list[int] = []
        size = hits = 0
        for index, needed_again in enumerate(self._needed_again):
            hit = kept_for.pop(index, 0)
            hits, size = hits + hit, size - hit
            for user, blocks in needed_again:
                if not kept_for[user]:
                    heapq.heappush(latest_first, -user)
                kept_for[user] += blocks
                size += blocks
            while size > capacity:
                user = -latest_first[0]
                dropped = min(kept_for[user], size - capacity)
                kept_for[user] -= dropped
                size -= dropped
                if not kept_for[user]:
                    heapq.heappop(latest_first)
        return hits

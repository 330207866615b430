"""Keeps a tier within `max_write_bytes_per_day`, and spends that on what is worth most.

What will be offered later is unknown, so the last of a day's bytes are kept for the best: anything
may use the first half, the next quarter goes by rank, and the last only to text that has come back.
"""

from collections import deque

from ..cache.forecast.history import Appraisal

_DAY_S, _SLOT_S = 86_400, 600
_OFFERS_RANKED = 256


class WriteBudget:
    def __init__(self, bytes_per_day: int) -> None:
        self._bytes_per_day = bytes_per_day
        self._values: deque[float] = deque(maxlen=_OFFERS_RANKED)
        self._slots: deque[list[float]] = deque()
        """When each stops counting, and its bytes."""
        self._spent = 0.0
        self._reserved = 0.0

    def reserve(self, appraisal: Appraisal, size: float, now: float) -> float:
        """Returns how much of `size` may be written. Pass that to `settle` afterwards."""
        while self._slots and self._slots[0][0] <= now:
            self._spent -= self._slots.popleft()[1]
        value, values = appraisal.value, self._values
        values.append(value)
        rank = (sum(other < value for other in values) + values.count(value) / 2) / len(values)
        limit = self._bytes_per_day * (2 + rank + appraisal.has_come_back) / 4
        granted = min(max(limit - self._spent - self._reserved, 0), size)
        self._reserved += granted
        return granted

    def settle(self, granted: float, written: float, now: float) -> None:
        self._reserved -= granted
        if not self._slots or self._slots[-1][0] < now + _DAY_S:
            self._slots.append([now + _DAY_S + _SLOT_S, 0])
        self._slots[-1][1] += written
        self._spent += written

"""Ranks spells by their age once nearly all of their like have come back.

Few returns come that late, so the model's values there are rough. They are also all that decides
in a large RAM, where following each small difference loses to LRU about as often as it wins.
"""

import numpy as np

from .ages import BUCKETS, Floats, exposure_of, fit_hazards, hits_per_second

_SHARE_OF_RETURNS_IN_TIME = 0.95
# An overdue spell stands out from those of its age only by what exceeds this factor.
_DOUBT = 4.0


class Overdue:
    def __init__(self, ages: Floats, reused: Floats) -> None:
        """From conversations' spells, open ones included."""
        events, exposure = exposure_of(ages, reused)
        in_time = _SHARE_OF_RETURNS_IN_TIME * events.sum()
        self._first = 1 + int(np.searchsorted(events.cumsum(), in_time))
        usual = hits_per_second(fit_hazards(events, exposure), range(self._first, BUCKETS))
        self._usual: list[float] = np.minimum.accumulate(usual).tolist()

    def evened(self, value: float, bucket: int, last: int) -> tuple[float, int]:
        """Most overdue spells get the usual value of their age, which never rises with it.

        Takes and returns a value in `bucket`, and the `last` bucket in which it is no lower.
        """
        if bucket < self._first:
            return value, min(last, self._first - 1)
        return min(max(self._usual[bucket - self._first], value / _DOUBT), value * _DOUBT), bucket

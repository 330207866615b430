"""Ranks spells by their age once nearly all of their like have come back.

Few returns come that late, so the model's values there are rough. They are also all that decides
in a large RAM, where following each small difference loses to LRU about as often as it wins.
"""

import numpy as np
from numpy.typing import NDArray

from .ages import BUCKETS, Floats, exposure_of, fit_hazards, hits_per_second

_SHARE_OF_RETURNS_IN_TIME = 0.95
# An overdue spell stands out from those of its age only by what exceeds this factor.
_DOUBT = 4.0


class Overdue:
    def __init__(self, ages: Floats, reused: Floats) -> None:
        """From conversations' spells, open ones included."""
        events, exposure = exposure_of(ages, reused)
        first = 1 + np.searchsorted(events.cumsum(), _SHARE_OF_RETURNS_IN_TIME * events.sum())
        buckets = np.arange(BUCKETS)
        self._doubt = np.where(buckets < first, 1.0, _DOUBT)
        self._usual = hits_per_second(fit_hazards(events, exposure), buckets)
        self._usual[first:] = np.minimum.accumulate(self._usual[first:])

    def evened(self, values: Floats, buckets: NDArray[np.intp]) -> Floats:
        """Most overdue spells get the usual value of their age, which never rises with it."""
        doubt = self._doubt[buckets]
        evened: Floats = self._usual[buckets].clip(values / doubt, values * doubt)
        return evened

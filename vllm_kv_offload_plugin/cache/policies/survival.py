"""Learns how likely a stretch of chunks is to be reused at each age. See docs/policies.md.

A spell lasts from one use of a stretch to the next. Its hazard in age bucket k is

    base[kind][k] x the product, over its features f, of factor[kind][f][value][band of k].
"""

from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from functools import reduce
from operator import mul

import numpy as np
from numpy.typing import NDArray

from .ages import BUCKETS, EDGES, PRIOR_HAZARD, WIDTHS, Floats, best_plan, bucket_of, fit_hazards
from .overdue import Overdue


class SpellKind(IntEnum):
    FIRST = 0
    """The new part of a request that follows up on none."""
    CHAIN = 1
    """The end of a conversation that has been followed up."""
    SHARED = 2
    LEFT_MOST = 3
    """What a request did not match of a stretch, if it matched less than half."""
    LEFT_TIP = 4
    EXPECTED = 5
    """A conversation whose client has said when it returns."""


FEATURES = 4
FEATURE_VALUES = 24
DUE_AT_S = 76.0
"""The age at which every expected spell is due, in the middle of a bucket."""

_BAND_BUCKETS = 4
_BANDS = BUCKETS // _BAND_BUCKETS
_BAND_OF = np.arange(BUCKETS) // _BAND_BUCKETS
_BUCKET_ENDS = [*EDGES[1:-1].tolist(), np.inf]
# Before any evidence, a hint mostly comes true within a factor of 1.7 of its time.
_PRIOR_OF_EXPECTED = np.where(
    abs(np.log2(EDGES[1:] / DUE_AT_S) - 0.25) < 0.75, 0.5, PRIOR_HAZARD / 5
)
# A factor stays near 1 until about this many events speak against it.
_PRIOR_EVENTS = 20
_REMEMBERED_SPELLS = 32_768
# A slice of a refit makes one pass over about this many spells. Even an empty pass takes time.
_SLICE_SPELLS = 8192
_EMPTY_PASS_SPELLS = 1024


class SurvivalModel:
    def __init__(self) -> None:
        self._traits = np.zeros((_REMEMBERED_SPELLS, 1 + FEATURES), np.int8)
        self._opened_at = np.zeros(_REMEMBERED_SPELLS)
        self._closed_at = np.zeros(_REMEMBERED_SPELLS)
        self._reused = np.zeros(_REMEMBERED_SPELLS)
        self._pace = np.ones(_REMEMBERED_SPELLS)
        self._spells = 0
        self.start_anew()

    def start_anew(self) -> None:
        """Forget all that was learned. Only the open spells still count."""
        closed = self._closed_at < np.inf
        self._opened_at[closed], self._reused[closed] = self._closed_at[closed], 0
        kinds = len(SpellKind)
        self._base = np.tile(PRIOR_HAZARD, (kinds, 1))
        self._base[SpellKind.EXPECTED] = _PRIOR_OF_EXPECTED
        self._level = np.ones((kinds, FEATURES, FEATURE_VALUES))
        self._factor = np.ones((kinds, FEATURES, FEATURE_VALUES, _BANDS))
        self._known_values: dict[tuple[bytes, int], tuple[float, float]] = {}
        self._overdue: Overdue | None = None
        self.is_fitted = False

    def open(self, traits: bytes, now: float, pace: float = 1.0) -> int:
        """`traits` are the kind, and then the features. Returns the spell's number."""
        row = self._spells % _REMEMBERED_SPELLS
        self._traits[row], self._pace[row] = tuple(traits), pace
        self._opened_at[row], self._closed_at[row], self._reused[row] = now, np.inf, 0
        self._spells += 1
        return self._spells - 1

    def restart(self, number: int, now: float) -> None:
        if number >= self._spells - _REMEMBERED_SPELLS:
            self._opened_at[number % _REMEMBERED_SPELLS] = now

    def close(self, number: int, now: float, reused_share: float) -> None:
        if number >= self._spells - _REMEMBERED_SPELLS:
            row = number % _REMEMBERED_SPELLS
            self._closed_at[row], self._reused[row] = now, reused_share

    def value(self, traits: bytes, age: float) -> tuple[float, float]:
        """Expected hits for each second in the cache, and the age until which they are no fewer."""
        key = (traits, bisect_right(_BUCKET_ENDS, age))
        if (known := self._known_values.get(key)) is None:
            known = self._known_values[key] = self._value_in(*key)
        return known

    def _value_in(self, traits: bytes, bucket: int) -> tuple[float, float]:
        kind, factors = traits[0], self._factor[traits[0]]
        by_band = reduce(mul, (factors[feature] for feature in enumerate(traits[1:])))
        value, last = best_plan((self._base[kind] * by_band[_BAND_OF]).tolist(), bucket)
        # The other kinds don't count their age from their last use, or not in real seconds.
        if self._overdue and kind <= SpellKind.SHARED:
            value, last = self._overdue.evened(value, bucket, last)
        return value, _BUCKET_ENDS[last]

    def refit(self, now: float) -> Iterator[None]:
        """One sweep over the newest spells, in slices of a millisecond or two.

        Open spells count as not reused so far. The fit takes effect when it is whole.
        """
        count = min(self._spells, _REMEMBERED_SPELLS)
        traits, reused = self._traits[:count].copy(), self._reused[:count].copy()
        ages = np.minimum(self._closed_at[:count], now) - self._opened_at[:count]
        ages = np.maximum(ages, 0) * self._pace[:count]
        fit = self._base.copy(), self._level.copy(), self._factor.copy()
        work = 0
        for kind in SpellKind:
            rows = np.flatnonzero(traits[:, 0] == kind)
            if not len(rows):
                continue
            of_kind = [parameters[kind] for parameters in fit]
            for _ in _refit_kind(kind, of_kind, traits[rows, 1:], ages[rows], reused[rows]):
                work += len(rows) + _EMPTY_PASS_SPELLS
                if work >= _SLICE_SPELLS:
                    work = 0
                    yield
        of_conversations = traits[:, 0] <= SpellKind.CHAIN
        self._overdue = Overdue(ages[of_conversations], reused[of_conversations])
        self._base, self._level, self._factor = fit
        self._known_values.clear()
        self.is_fitted = True


def _refit_kind(
    kind: SpellKind, fit: list[Floats], features: NDArray[np.int8], ages: Floats, reused: Floats
) -> Iterator[None]:
    """Changes `fit` in place. Yields after each pass over the spells.

    Each band has an array of its own: one for all would cost more in page faults than in sums.
    """
    base, level, factor = fit
    last = bucket_of(ages)
    last_band = _BAND_OF[last]
    in_last = np.where(reused > 0, 0.5, np.clip((ages - EDGES[last]) / WIDTHS[last], 0, 1))
    columns = [features[:, feature].astype(np.intp) for feature in range(FEATURES)]
    yield
    factors = [table[columns[0]] for table in factor[0].T]
    for feature in range(1, FEATURES):
        yield
        _scale(factors, factor[feature], columns[feature])
    yield
    beyond = _sum_by(last, factors, BUCKETS)[::-1].cumsum(axis=0)[::-1]
    exposure = np.append(beyond[np.arange(1, BUCKETS), _BAND_OF[:-1]], 0)
    for feature, values in enumerate(columns):
        in_last *= factor[feature][values, last_band]
    exposure += np.bincount(last, in_last, BUCKETS)
    events = np.bincount(last, reused, BUCKETS).astype(float)
    if kind is SpellKind.EXPECTED:
        # Hints that never come true lower the whole curve, or its short buckets would stay high.
        prior = _PRIOR_OF_EXPECTED * min(
            (events.sum() + 1) / (exposure @ _PRIOR_OF_EXPECTED + 1), 1
        )
        base[:] = prior * (events + 1) / (exposure * prior + 1)
    else:
        base[:] = fit_hazards(events, exposure)
    yield
    by_band = base[:, None] * (_BAND_OF[:, None] == np.arange(_BANDS))
    expected = factors
    _scale(expected, by_band.cumsum(axis=0) - by_band, last)
    in_last *= base[last]
    for band, of_band in enumerate(expected):
        of_band += in_last * (last_band == band)
    for feature, values in enumerate(columns):
        yield
        old = factor[feature].copy()
        places = values * _BANDS + last_band
        events = np.bincount(places, reused, old.size).astype(float).reshape(old.shape)
        without = _sum_by(values, expected, FEATURE_VALUES) / old
        by_age = old / level[feature][:, None]
        level[feature] = _shrunk(events.sum(axis=1), (without * by_age).sum(axis=1))
        column = level[feature][:, None]
        factor[feature] = column * _shrunk(events, without * column)
        yield
        _scale(expected, factor[feature] / old, values)


def _scale(bands: list[Floats], table: Floats, labels: NDArray[np.intp]) -> None:
    for of_band, factors in zip(bands, table.T, strict=True):
        of_band *= factors[labels]


def _sum_by(labels: NDArray[np.intp], bands: list[Floats], count: int) -> Floats:
    return np.stack([np.bincount(labels, of_band, count) for of_band in bands], axis=1, dtype=float)


def _shrunk(events: Floats, expected: Floats) -> Floats:
    return (events + _PRIOR_EVENTS) / (expected + _PRIOR_EVENTS)

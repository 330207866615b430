"""The buckets of age that the hazard policy works in, and the sums over a hazard for each."""

from collections.abc import Iterable, Sequence
from math import expm1

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Two buckets for each doubling of the age, up to two days.
BUCKETS = 44
_FIRST_BUCKET_S = 1 / 16
EDGES = np.concatenate([[0], _FIRST_BUCKET_S * 2 ** (np.arange(BUCKETS) / 2)])
WIDTHS = np.diff(EDGES)
# Requests come in bursts, and even the shortest stay takes room from the rest of its burst.
_COSTS = [1.0, *WIDTHS[1:].tolist()]
# Before any evidence a spell is worth less the older it is, as in LRU.
PRIOR_HAZARD = 0.05 * np.minimum(WIDTHS, 1)
_EVENTS_AGAINST_PRIOR = 4


def bucket_of(ages: Floats) -> NDArray[np.intp]:
    return np.searchsorted(EDGES[1:-1], ages, side="right")


def exposure_of(ages: Floats, reused: Floats) -> tuple[Floats, Floats]:
    """For each bucket: the reuses in it, and how many of these spells have passed through it."""
    last = bucket_of(ages)
    ending = np.bincount(last, minlength=BUCKETS)
    exposure = ending[::-1].cumsum()[::-1] - ending / 2
    return np.bincount(last, reused, BUCKETS).astype(float), exposure


def fit_hazards(events: Floats, exposure: Floats) -> Floats:
    """Where there is little evidence, a bucket's hazard follows the one before it."""
    hazards, previous = np.empty(BUCKETS), 1.0
    for bucket in range(BUCKETS):
        # The prior counts as one event, and as less in a bucket that is too short for one.
        weight = min(WIDTHS[bucket], 1)
        prior = min(PRIOR_HAZARD[bucket], previous * weight)
        # Or the empty buckets before a fixed pause would outweigh any number of returns.
        trust = weight / (1 + (events[bucket] / _EVENTS_AGAINST_PRIOR) ** 2)
        hazards[bucket] = (events[bucket] + trust) / (exposure[bucket] + trust / prior)
        previous = hazards[bucket] / weight
    return hazards


def best_plan(hazards: Sequence[float], bucket: int) -> tuple[float, int]:
    """Of all plans "keep it until bucket k ends": the most hits a second, and that k.

    Looking ahead matters: a turn that has just arrived won't come back in the next seconds.
    Until bucket k ends, what is left of the plan earns at least as much.
    """
    best, last, waiting, hits, seconds = 0.0, bucket, 1.0, 0.0, 0.0
    for k in range(bucket, BUCKETS):
        returning = -waiting * expm1(-hazards[k])
        waiting -= returning
        hits += returning
        seconds += returning * _COSTS[k] / hazards[k]
        if hits > best * seconds:
            best, last = hits / seconds, k
    return best, last


def hits_per_second(hazards: Floats, buckets: Iterable[int]) -> Floats:
    """By the best plan from each of `buckets` on."""
    listed = hazards.tolist()
    return np.array([best_plan(listed, bucket)[0] for bucket in buckets])

"""The buckets of age that the hazard policy works in, and the sums over a hazard for each."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Two buckets for each doubling of the age, up to two days.
BUCKETS = 44
_FIRST_BUCKET_S = 1 / 16
EDGES = np.concatenate([[0], _FIRST_BUCKET_S * 2 ** (np.arange(BUCKETS) / 2)])
WIDTHS = np.diff(EDGES)
# Requests come in bursts, and even the shortest stay takes room from the rest of its burst.
_COSTS = np.concatenate([[1.0], WIDTHS[1:]])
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


def hits_per_second(hazards: Floats, buckets: NDArray[np.intp]) -> Floats:
    """From each of `buckets` on: the best of all plans of the form "keep it until bucket k ends".

    Looking ahead matters: a turn that has just arrived won't come back in the next seconds.
    """
    ahead = np.arange(BUCKETS) >= buckets[:, None]
    chances = -np.expm1(-hazards) * ahead
    hazards_ahead = hazards * ahead
    hits = chances * np.exp(hazards_ahead - hazards_ahead.cumsum(axis=1))
    seconds = (hits * _COSTS / hazards).cumsum(axis=1)
    rates: Floats = (hits.cumsum(axis=1) / np.maximum(seconds, 1e-300)).max(axis=1)
    return rates

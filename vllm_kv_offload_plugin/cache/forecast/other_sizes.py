"""Estimates the hits that a smaller or a larger RAM would give, from the cache's history.

A cache of any size holds about those runs that the policy values most. So a sample of the history
says how large a cache must be to hold a run of some value, and requests draw a curve of hits by
size. That curve is too hopeful, so we start on it where it has the true hits, and go from there.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from ..host_cache import HostCache
from ..keys import Keys
from ..prefixes.tree import Run

FACTORS = (0.5, 2.0, 4.0)
_SAMPLES_IN_CACHE, _REQUESTS_FOR_A_SAMPLE = 16, 4
# A survey must be quick, or it would miss the young runs. A rest then spreads its cost.
_RUNS_AT_ONCE, _RUNS_FOR_A_REST = 1024, 64

_Rank = tuple[float, int]


class OtherSizes:
    def __init__(self, cache: HostCache, device_chunks: int) -> None:
        self._cache = cache
        ram, known = cache.attention_chunks, cache.attention_chunks + cache.index.history_chunks
        self._stride = stride = max((device_chunks + ram) // _SAMPLES_IN_CACHE, 1)
        self._steps = {
            factor: ram * (factor - 1) / stride
            for factor in FACTORS
            if ram and device_chunks + ram * factor <= known
        }
        """From the true size to each other one that the history reaches, in samples."""
        self._ranks: list[_Rank] = []
        """Of one chunk in each stride of the history, the lowest first."""
        self._reused = [0] * (int(max(FACTORS) + 1) * (device_chunks + ram) // stride + 1)
        """Requests' chunks, by the samples that outranked them."""
        self._requests = 0
        self._hits = self._chunks = self._sampled_hits = self._sampled_chunks = 0.0
        self._survey = self._surveys()

    def started(self, keys: Keys, hit_chunks: float, prompt_chunks: float) -> None:
        """Before the cache counts the request as seen. The hit is on the device and in RAM."""
        if not self._steps:
            return
        self._requests += 1
        self._hits += hit_chunks
        self._chunks += prompt_chunks
        if self._requests % _REQUESTS_FOR_A_SAMPLE:
            return
        next(self._survey)
        self._sampled_hits += hit_chunks
        self._sampled_chunks += prompt_chunks
        (run, end), place = self._cache.last_seen(keys), len(self._reused)
        while run.parent and place:  # What is kept keeps its prefix.
            place = min(place, len(self._ranks) - bisect_right(self._ranks, self._rank(run)))
            if place < len(self._reused):
                self._reused[place] += end - run.start
            run, end = run.parent, run.start
        self._reused[0] += end

    def hit_ratios(self) -> dict[float, float]:
        if not self._sampled_chunks:
            return {}
        curve, sizes = np.cumsum([0, *self._reused]), np.arange(len(self._reused) + 1)
        here = np.interp(self._sampled_hits, curve, sizes)
        there = np.interp(here + np.array([*self._steps.values()]), sizes, curve)
        gains = (there - np.interp(here, sizes, curve)) / self._sampled_chunks
        ratios = np.clip(self._hits / self._chunks + gains, 0, 1)
        return dict(zip(self._steps, ratios.tolist(), strict=True))

    def _rank(self, run: Run) -> _Rank:
        index = self._cache.index
        value = np.inf if run.running else index.policy.value(run, index.now)
        return value, run.last_used - index.uses

    def _surveys(self) -> Iterator[None]:
        """Each sampled request takes it on to its next yield."""
        while True:
            runs, ranks, passed = [*self._cache.index.root.children.values()], [], 0
            for number, run in enumerate(runs):
                runs += run.children.values()
                is_known = run.sightings > 0 and run.parent is not None
                samples, passed = divmod(passed + run.length * is_known, self._stride)
                if samples:
                    ranks += [self._rank(run)] * samples
                if (number + 1) % _RUNS_AT_ONCE == 0:
                    yield
            self._ranks, rest = sorted(ranks), 1 + len(runs) // _RUNS_FOR_A_REST + len(ranks) // 2
            runs.clear()
            yield from [None] * rest

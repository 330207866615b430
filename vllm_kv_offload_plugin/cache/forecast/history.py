"""What the cache has seen of a request's chunks, and what it concludes from that."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from ..context import ReqContext
from ..host_cache import HostCache
from ..keys import Keys
from ..lookup import attention_end
from ..prefixes.tree import Run
from .spacing import spaced_points


class SeenRun(NamedTuple):
    """A stretch of the request that the same earlier requests contained. Its ends are in tokens."""

    stored_end: int
    """How far RAM has ever held it."""
    asked_end: int
    """Its end, or 0 if it is known only from a tier and no request contained it."""
    is_coming: bool
    """Whether a request that is still being computed may yet store all of it."""


class Past(NamedTuple):
    attention_end: int
    """On a hybrid, how far RAM holds the attention KV, whether or not it can be resumed there."""
    runs: list[SeenRun]


class Appraisal(NamedTuple):
    value: float
    """As the policy sees it."""
    has_come_back: bool
    """Whether an earlier request had at least half of it."""


class History:
    def __init__(self, cache: HostCache) -> None:
        self._cache = cache

    def keys_of(self, hashes: Sequence[bytes]) -> Keys:
        """Known ones are copied from the tree, which is many times quicker than packing them."""
        tip, known = self._cache.index.root.follow(hashes, len(hashes))
        keys = tip.prefix(known)
        keys.extend(hashes[known:])
        return keys

    def resident_end(self, keys: Keys) -> int:
        """The chunk beyond which RAM has nothing of a request, in any group."""
        run, known = self._cache.index.find(keys)
        while run.parent and not run.resident:
            run = run.parent
        return min(run.start + run.resident, known)

    def past(self, keys: Keys, hit_tokens: int) -> Past:
        """What became of a request's chunks beyond its hit."""
        cache = self._cache
        index, layout, size = cache.index, cache.layout, cache.layout.chunk_tokens
        tip, known = index.find(keys)
        path, held = [run for run in tip.path() if run.end * size > hit_tokens], 0
        if layout.is_hybrid and (resident := self.resident_end(keys)) * size > hit_tokens:
            held = min(resident, attention_end(layout, index.all_answers(tip)))
        coming = _end_of_coming(cache, path)
        runs = [
            SeenRun(min(run.stored_end * size, end), end if run.sightings else 0, run.end <= coming)
            for run in path
            for end in [min(run.end, known) * size]
        ]
        return Past(held * size, runs)

    def appraise(self, keys: Keys, chunks: int) -> Appraisal:
        """Of the first `chunks` of a request that has run."""
        index = self._cache.index
        tip, known = index.root.follow(keys, chunks)
        seen_again = max((run.end for run in tip.path() if run.sightings > 1), default=0)
        value = index.policy.value(self._cache.appraise(tip), index.now) if known else 0.0
        return Appraisal(value, 2 * min(seen_again, known) >= chunks)

    def most_used(self, most_chunks: float, most_runs: int) -> list[tuple[Keys, bytes]]:
        """The prefixes that most requests had, and their authors. Each end was in two at least."""
        order, chosen = count(), list[Run]()
        heap = [(0, 0, 0, self._cache.index.root)]
        while heap and len(chosen) <= most_runs:
            run = heappop(heap)[-1]
            if run.length <= most_chunks:
                most_chunks -= run.length
                chosen.append(run)
                for child in (child for child in run.children.values() if child.sightings > 1):
                    heappush(heap, (-child.sightings, -child.last_used, next(order), child))
        inner = {run.parent for run in chosen}
        return [(tip.prefix(tip.end), tip.author) for tip in chosen[1:] if tip not in inner]

    def resume_points(
        self, keys: Keys, context: ReqContext, hit: int, end: int, *, keeps_end: bool = False
    ) -> set[int]:
        """Where to keep windows and states, for a prompt that hits `hit` of `end` chunks.

        Call it before `touch`. A full RAM keeps none at `end` if next turns tend to part before
        it, unless it `keeps_end`.
        """
        cache, layout, rewrites = self._cache, self._cache.layout, self._cache.rewrites
        # An eviction frees a whole branch, but the next requests will need those frames.
        spare = 0 if cache.index.has_evicted else cache.pool.free_count
        spare -= cache.frames_to_resume(end)
        tokens = max(context.prompt_tokens, end * layout.chunk_tokens)  # A session's grows.
        next_turn = min(max(rewrites.best_point(tokens), hit) or end, end)
        points = {next_turn, *spaced_points(layout, cache.block_frames, hit, end, spare)}
        if spare > 0 or keeps_end:
            points.add(end)
        if spare > 0 or not rewrites.is_usual(*cache.last_seen(keys)):
            points.add(cache.fork(keys, context))
        return points - {0}


def _end_of_coming(cache: HostCache, path: list[Run]) -> int:
    """How far the path may yet be stored by requests that are still being computed."""
    unstored = [run for run in path if run.users and run.resident < run.length]
    end = 0
    for lease in cache.leases.values() if unstored else ():
        if lease.sighting and lease.sighting.admitted > end:
            run = lease.tip
            while run.parent and run.end > unstored[0].start and run not in unstored:
                run = run.parent
            if run in unstored:
                end = max(end, min(run.end, lease.sighting.admitted))
    return end

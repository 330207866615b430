"""What became of the chunks of a request that the cache has seen before."""

from typing import NamedTuple

from .host_cache import HostCache
from .keys import Keys
from .lookup import Answer
from .tree import Run


class SeenRun(NamedTuple):
    """A stretch of the request that the same earlier requests contained. Its ends are in tokens."""

    stored_end: int
    """How far RAM has ever held it."""
    asked_end: int
    """Its end, or 0 if it is known only from a tier and no request contained it."""
    is_coming: bool
    """Whether a request that is still being computed may yet store all of it."""


class History(NamedTuple):
    attention_end: int
    """On a hybrid, how far RAM holds the attention KV, whether or not it can be resumed there."""
    runs: list[SeenRun]


def history_of(cache: HostCache, keys: Keys, hit_tokens: int) -> History | None:
    index, size, groups = cache.index, cache.layout.chunk_tokens, cache.layout.groups
    tip, known = index.root.follow(keys, len(keys))
    if known * size <= hit_tokens:
        return None
    path, attention_end = tip.path(), 0
    if any(group.is_sparse for group in groups):
        held = max((run.start + run.resident for run in path if run.resident), default=0)
        attention_end = min(held, known) * size
        for group in (group for group in groups if not group.is_sparse):
            blocks = (index.answers(tip, group.index) + bytes([Answer.MISS])).index(Answer.MISS)
            attention_end = min(attention_end, blocks * group.block_tokens)
    coming = _end_of_coming(cache, path)
    runs = [
        SeenRun(min(run.stored_end * size, end), end if run.sightings else 0, run.end <= coming)
        for run in path
        for end in [min(run.end, known) * size]
    ]
    return History(attention_end, runs)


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

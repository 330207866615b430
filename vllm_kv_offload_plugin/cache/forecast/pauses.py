"""Follows conversations between an answer and the next request, and learns how soon that comes.

The eviction policy's ages run from one start to the next, and so include the time in the queue.
These don't, or holding requests back would make every conversation look slow to return.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..context import ReqContext
from ..host_cache import HostCache
from ..keys import Keys
from ..policies.ages import BUCKETS, Floats, bucket_of, exposure_of, hits_per_second

_MOST_OPEN, _MOST_ENDED = 4096, 1024
# A pause is given up once later ones take this many times the cache.
_TURNOVERS = 4


@dataclass(eq=False, slots=True)
class Pause:
    since: float
    is_follow_up: bool
    """Whether the conversation has come back before."""
    return_at: int
    """A request that has this many of its chunks is its next turn."""
    owner: Hashable
    chunks: int = 0
    """Those that no later request has contained."""


class Arrival(NamedTuple):
    chunks: int
    """What the request has taken over from paused conversations."""
    is_follow_up: bool
    known: int
    """Its chunks that earlier requests had."""


class Outlook(NamedTuple):
    """The paused conversations, the most valuable first."""

    chunks: Floats
    returns_a_second: Floats
    chances: Floats
    """That each returns at all."""
    owners: list[Hashable]
    fresh_rate: float
    """The returns a second of one that has only just been answered."""


class Pauses:
    def __init__(self, cache: HostCache, capacity_chunks: float) -> None:
        self._cache = cache
        self._most_chunks = _TURNOVERS * capacity_chunks
        self._open: dict[Pause, None] = {}
        self._chunks = 0
        self._ends = 0
        self._ended = np.zeros((_MOST_ENDED, 3))
        """Each one's length, whether it followed a follow-up, and whether it ended in a return."""

    def arrived(self, keys: Keys) -> Arrival:
        last, known = self._cache.last_seen(keys)
        taken, is_follow_up = 0, False
        for run in last.path() if self._open else ():
            if (pause := run.pause) not in self._open:
                continue
            chunks = min(min(run.end, known) - run.start, pause.chunks)
            run.pause, taken = None, taken + chunks
            pause.chunks -= chunks
            self._chunks -= chunks
            if min(run.end, known) >= pause.return_at:
                is_follow_up = True
                self._end(pause, has_returned=True)
        return Arrival(taken, is_follow_up, known)

    def answered(self, context: ReqContext, arrival: Arrival, owner: Hashable) -> None:
        """Before `request_finished`."""
        if not (lease := self._cache.lease_of(context)):
            return
        prompt = context.prompt_tokens // self._cache.layout.chunk_tokens
        # A next turn may rewrite the end of this one, but a mere sibling has none of its new text.
        return_at = min(max(-(-(arrival.known + prompt) // 2), 1), lease.tip.end)
        pause, run = Pause(self._cache.now, arrival.is_follow_up, return_at, owner), lease.tip
        while run.parent and run.running == 1 and not run.waiters:
            if (earlier := run.pause) in self._open:
                chunks = min(run.length, earlier.chunks)
                earlier.chunks -= chunks
                self._chunks -= chunks
            run.pause, pause.chunks = pause, pause.chunks + run.length
            run = run.parent
        if pause.chunks:
            self._open[pause] = None
            self._chunks += pause.chunks
        while self._chunks > self._most_chunks or len(self._open) > _MOST_OPEN:
            self._end(next(iter(self._open)), has_returned=False)

    def _end(self, pause: Pause, has_returned: bool) -> None:
        del self._open[pause]
        self._chunks -= pause.chunks
        row = self._cache.now - pause.since, pause.is_follow_up, has_returned
        self._ended[self._ends % _MOST_ENDED] = row
        self._ends += 1

    def forget_open(self) -> None:
        self._open.clear()
        self._chunks = 0

    def size(self, point_chunks: float) -> float:
        """Of all paused conversations, each with a resume point."""
        return self._chunks + len(self._open) * point_chunks

    def outlook(self) -> Outlook:
        """With no prior: conversations are expected back only once some have come back."""
        now, pauses = self._cache.now, list(self._open)
        rows = np.zeros((3, len(pauses)))
        rows[:2] = [now - p.since for p in pauses], [p.is_follow_up for p in pauses]
        ages, kinds, returns = np.hstack([rows, self._ended[: self._ends].T])
        open_kinds = kinds[: len(pauses)].astype(np.intp)
        open_buckets = bucket_of(ages[: len(pauses)])
        rates, chances = np.zeros((2, 2, BUCKETS))
        for kind in (0, 1):
            events, exposure = exposure_of(ages[kinds == kind], returns[kinds == kind])
            hazards = (events + 1e-9) / (exposure + 1)
            buckets = [*{0, *open_buckets[open_kinds == kind].tolist()}]
            rates[kind, buckets] = hits_per_second(hazards, buckets)
            chances[kind] = -np.expm1(-hazards[::-1].cumsum()[::-1])
        at = open_kinds, open_buckets
        order = np.argsort(-rates[at], kind="stable")
        return Outlook(
            np.array([pause.chunks for pause in pauses], float)[order],
            rates[at][order],
            chances[at][order],
            [pauses[n].owner for n in order],
            float(rates[:, 0].max()),
        )

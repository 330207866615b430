"""Acts on what clients say of the future: to keep a prefix, or when a conversation returns."""

import heapq
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ..authors import names_of
from ..context import ReqContext
from ..host_cache import HostCache
from ..keys import Keys

_MOST_PATHS = 10_000
# The sooner a conversation is due the more it is worth, which a client must not push without end.
_SOONEST_S = 1.0


class _Path(NamedTuple):
    last_key: bytes
    chunks: int
    frames: int
    holder: ReqContext


@dataclass(eq=False)
class _Retention:
    expires_at: float
    account: int
    paths: list[_Path] = field(default_factory=list)


class Hints:
    """A retention is a lease that outlives its request, so no policy can evict it."""

    def __init__(self, cache: HostCache, share: float) -> None:
        self._cache = cache
        self._most_frames = share * cache.pool.total
        self._by_name: dict[Hashable, _Retention] = {}
        self._expiries: list[tuple[float, int, Hashable]] = []
        self._serial = count()
        self._paths = 0
        self._by_account: Counter[int] = Counter()
        self.frames = 0
        """A prefix that several retain counts for each of them."""

    def foresee(self, context: ReqContext, returns_in_s: float) -> None:
        """Take a running request's word on when its conversation returns. Infinity is never."""
        cache = self._cache
        if not (lease := cache.lease_of(context)) or not (branch := lease.own_branch()):
            return
        if returns_in_s < math.inf:
            cache.index.policy.expected(branch, max(returns_in_s, _SOONEST_S), cache.now)
        else:
            for run in branch:
                run.is_finished = True

    def retain(
        self, context: ReqContext, lease_id: str, keys: Keys, chunks: int, ttl_s: float
    ) -> bool:
        """Add a prefix to a retention, and extend its life. Returns False if it does not fit."""
        cache, name = self._cache, (context.tenant, lease_id)
        account = cache.index.accounts.of(context.tenant)
        retention = self._by_name.get(name) or _Retention(0.0, account.number)
        covered = [
            p for p in retention.paths if p.chunks <= chunks and keys[p.chunks - 1] == p.last_key
        ]
        frames = cache.frames_to_resume(chunks)
        more = frames - sum(path.frames for path in covered)
        fits = (
            self.frames + more <= self._most_frames
            # What a tenant has only borrowed must stay evictable.
            and self._by_account[account.number] + more <= account.share
            and self._paths - len(covered) < _MOST_PATHS
        )
        if fits:
            holder = ReqContext("retention", author=context.author)
            path = _Path(keys[chunks - 1], chunks, frames, holder)
            cache.lease(keys, chunks, path.holder)
            self.frames += frames
            self._by_account[account.number] += frames
            self._paths += 1
            retention.paths.append(path)
            for old in covered:
                retention.paths.remove(old)
                self._drop(retention, old)
        if retention.paths:
            retention.expires_at = max(retention.expires_at, cache.now + ttl_s)
            if name not in self._by_name:
                self._by_name[name] = retention
                self._schedule(name)
        return fits

    def release(self, name: Hashable) -> None:
        if retention := self._by_name.pop(name, None):
            for path in retention.paths:
                self._drop(retention, path)
            if len(self._expiries) > 2 * len(self._by_name):
                self._expiries = []
                for other in self._by_name:
                    self._schedule(other)

    def invalidate(self, name: Hashable) -> None:
        """Release it, and drop its KV as far as no other conversation or tenant has that."""
        cache, retention = self._cache, self._by_name.get(name)
        if retention is None:
            return
        tips = [lease.tip for p in retention.paths if (lease := cache.lease_of(p.holder))]
        self.release(name)
        for run in (run for tip in tips for run in reversed(tip.path())):
            if not (run.users or run.resident_children) and run.account == retention.account:
                cache.index.drop(run)

    def release_authored(self, name: bytes) -> None:
        """By an erased tenant or salt."""
        for own, retention in list(self._by_name.items()):
            if any(name in names_of(path.holder.author) for path in retention.paths):
                self.release(own)

    def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= (now := self._cache.now):
            name = heapq.heappop(self._expiries)[2]
            if retention := self._by_name.get(name):
                self.release(name) if retention.expires_at <= now else self._schedule(name)

    def release_all(self) -> None:
        for name in list(self._by_name):
            self.release(name)

    def _schedule(self, name: Hashable) -> None:
        heapq.heappush(self._expiries, (self._by_name[name].expires_at, next(self._serial), name))

    def _drop(self, retention: _Retention, path: _Path) -> None:
        self._by_account[retention.account] -= path.frames
        self.frames -= path.frames
        self._paths -= 1
        self._cache.finish(path.holder)

"""Removes a tenant's or a salt's KV from RAM, and keeps what is still on its way out of it."""

from .authors import names_of
from .context import ReqContext
from .host_cache import HostCache
from .prefixes.tree import Run


class Erasures:
    def __init__(self, cache: HostCache) -> None:
        self._cache = cache
        self._until: dict[bytes, float] = {}

    def covers(self, context: ReqContext) -> bool:
        """Whether nothing of this request may be kept."""
        return bool(self._until and context.author) and any(
            context.arrived_at <= self._until[name]
            for name in names_of(context.author)
            if name in self._until
        )

    def erase(self, name: bytes, until: float) -> int:
        """It covers the requests that arrive `until` then. Returns the chunks removed."""
        self._until[name] = until
        self._cache.tails.drop(self.covers)
        index, chunks = self._cache.index, 0
        erased: dict[Run, None] = {}
        for run in reversed(index.root.descendants()):
            if name not in names_of(run.author):
                continue
            others = (c for c in run.children.values() if c.resident and c not in erased)
            # Tenants without a salt share prefixes. This one is another's text too.
            if heir := next(others, None):
                run.author = heir.author
            else:
                erased[run] = None
                chunks += run.resident
        for run in erased:
            index.drop(run)
        return chunks

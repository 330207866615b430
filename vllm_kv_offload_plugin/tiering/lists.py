"""A list of prefixes that the engines of one model keep in their tiers."""

from collections.abc import Callable, Sequence
from functools import partial

from ..storage.format import lists
from ..storage.format.lists import Prefix
from .link import Ended, TierLink
from .tasks import ReadList, WriteList


class SharedList:
    def __init__(
        self, name: str, tiers: Sequence[TierLink], on_news: Callable[[list[Prefix]], None]
    ) -> None:
        """`on_news` hears of a tier's list that differs from ours."""
        self._name, self._tiers, self._on_news = name, tiers, on_news
        self._content = b""

    def set(self, prefixes: list[Prefix]) -> None:
        self._content = lists.encode(prefixes) if prefixes else b""

    def read(self, write_at_ns: int | None = None) -> None:
        """With a time, each tier then gets ours, which by then has taken in the tier's news."""
        task = ReadList(self._name, lists.head_of(self._content))
        for tier in self._tiers:
            if tier.traits.reads:
                tier.send(None, task, partial(self._was_read, tier, write_at_ns))
            elif write_at_ns:
                self._write(tier, write_at_ns)

    def _was_read(self, tier: TierLink, write_at_ns: int | None, job: Ended) -> None:
        for content in dict.fromkeys(detail.progress.listed for detail in job.details):
            if content:
                self._on_news(lists.decode(content))
        if job.success and write_at_ns:
            self._write(tier, write_at_ns)

    def write(self, used_ns: int) -> None:
        for tier in self._tiers:
            self._write(tier, used_ns)

    def _write(self, tier: TierLink, used_ns: int) -> None:
        if tier.traits.writes and 0 < len(self._content) <= lists.LARGEST_LIST:
            tier.send(None, WriteList(self._name, self._content, used_ns), lambda job: None)

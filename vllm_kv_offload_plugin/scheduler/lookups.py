"""Answers vLLM's lookups: how many tokens RAM adds to the device's hit, or to ask again later."""

from dataclasses import dataclass

from ..cache.context import ReqContext
from ..cache.lookup import Answer, longest_expected, longest_ready
from ..cache.ram import Ram
from ..observe import metrics
from .loads import Loads
from .phases import Phase
from .prompt_tails import PromptTails
from .requests import Tracked


@dataclass(slots=True)
class Lookup:
    """A waiting request's latest lookup."""

    device_tokens: int = 0
    expected_tokens: int = 0
    """Where it could have resumed, had it waited for all that was on its way to RAM."""
    is_streamed: bool = False
    deferred_since: float | None = None
    awaited_load: tuple[int, ReqContext] | None = None
    """The device's hit when it began to wait for another request's load, and that request."""


class Lookups:
    def __init__(
        self,
        ram: Ram,
        loads: Loads,
        tails: PromptTails | None,
        tally: metrics.Tally,
        timeout_s: float,
    ) -> None:
        self._ram = ram
        self._loads = loads
        self._tails = tails
        self._tally = tally
        self._timeout_s = timeout_s
        self._latest: dict[Tracked, Lookup] = {}

    def peek(self, tracked: Tracked) -> bool:
        """Whether RAM has, or will have, anything for a request."""
        return self._with_tail(tracked, self._hits(tracked, 0)[1], 0) > 0

    def answer(
        self, tracked: Tracked, device_tokens: int, tiers_undecided: bool, streamable: int
    ) -> int | None:
        """`streamable` is where a hit ends that would have to come straight from the tiers."""
        lookup = self._latest.get(tracked) or self._latest.setdefault(tracked, Lookup())
        lookup.device_tokens = device_tokens
        # First, and cheap: while the engine has room, vLLM asks about the whole queue in each step.
        if tiers_undecided and self._may_wait(lookup):
            tracked.enter(Phase.PROBING)
            return None
        ready, expected = self._hits(tracked, device_tokens)
        lookup.is_streamed = streamable > expected
        if lookup.is_streamed:
            ready = expected = streamable
        is_coming = expected > ready or (
            ready > device_tokens and self._follows_load(tracked, lookup)
        )
        if is_coming and self._may_wait(lookup):
            tracked.enter(Phase.READING)
            return None
        if tracked.phase in (Phase.PROBING, Phase.READING):
            tracked.enter(Phase.QUEUED)
        lookup.expected_tokens = expected
        if lookup.is_streamed:
            return ready - device_tokens
        return self._with_tail(tracked, ready, device_tokens) - device_tokens

    def is_streamed(self, tracked: Tracked) -> bool:
        return self._latest[tracked].is_streamed

    def _with_tail(self, tracked: Tracked, hit: int, device_tokens: int) -> int:
        if self._tails is None:
            return hit
        return self._tails.extend(tracked, hit, tracked.loadable_tokens(device_tokens))

    def _hits(self, tracked: Tracked, device_tokens: int) -> tuple[int, int]:
        """Where the request could resume now, and where once pending stores have landed."""
        layout = self._ram.layout
        limit = tracked.loadable_tokens(device_tokens)
        limit -= limit % layout.chunk_tokens
        if limit <= device_tokens:
            return device_tokens, device_tokens
        keys, length = tracked.current_keys(), tracked.length
        answers = [manager.lookup(keys, tracked.context) for manager in self._ram.managers]
        ready = expected = longest_expected(layout, answers, device_tokens, limit, length)
        if any(Answer.PENDING in group_answers for group_answers in answers):
            ready = longest_ready(layout, answers, device_tokens, limit, length)
        return ready, expected

    def _follows_load(self, tracked: Tracked, lookup: Lookup) -> bool:
        """Whether another request is loading this prefix into the device's prefix cache."""
        loader = self._loads.loader_of(tracked, lookup.device_tokens)
        if loader is None:
            return False
        # Wait for one load only, unless that one lengthened the device's hit.
        if lookup.awaited_load is None or lookup.awaited_load[0] != lookup.device_tokens:
            lookup.awaited_load = (lookup.device_tokens, loader)
        return lookup.awaited_load[1] is loader

    def _may_wait(self, lookup: Lookup) -> bool:
        if lookup.deferred_since is None:
            lookup.deferred_since = self._ram.now
        return self._ram.now - lookup.deferred_since < self._timeout_s

    def take(self, tracked: Tracked) -> Lookup:
        """The request waits no more."""
        lookup = self._latest.pop(tracked, None) or Lookup()
        if lookup.deferred_since is not None:
            self._tally.observe(metrics.DEFERRED_SECONDS, self._ram.now - lookup.deferred_since)
        return lookup

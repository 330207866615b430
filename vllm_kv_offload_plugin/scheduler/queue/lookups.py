"""Answers vLLM's lookups: how many tokens we add to the device's hit, or to ask again later."""

from dataclasses import dataclass

from ...cache.context import ReqContext
from ...cache.lookup import Answer, longest_expected, longest_ready
from ...cache.ram import Ram
from ...tiering.prefetch import Prefetches
from ..moving.movers import Movers
from ..phases import Phase
from ..requests import Tracked
from .admission import Admission
from .partial_blocks import PartialBlocks
from .starvation import Starvation

# While a step has room, vLLM asks about one waiting request after another until one can run. So
# beyond this many that wait for KV, the next is computed, in room that would have gone unused.
_MOST_DEFERRED_IN_A_STEP = 2048


@dataclass(slots=True)
class Lookup:
    """A waiting request's latest lookup."""

    device_tokens: int = 0
    expected_tokens: int = 0
    """Where it could have resumed, had it waited for all that was on its way to RAM."""
    is_streamed: bool = False
    """Whether its hit is too long for RAM, and comes straight from the tiers."""
    deferred_since: float | None = None
    awaited_load: tuple[int, ReqContext] | None = None
    """The device's hit when it began to wait for another request's load, and that request."""


class Lookups:
    def __init__(
        self,
        ram: Ram,
        movers: Movers,
        prefetches: Prefetches,
        starvation: Starvation,
        admission: Admission | None,
        partial_blocks: PartialBlocks | None,
        timeout_s: float,
    ) -> None:
        self._ram, self._loads, self._spills = ram, movers.loads, movers.spills
        self._tails, self._starvation, self._timeout_s = movers.loads.tails, starvation, timeout_s
        self._prefetches, self._admission, self._partial = prefetches, admission, partial_blocks
        self._latest: dict[Tracked, Lookup] = {}
        self._deferred_in_step = 0

    def peek(self, tracked: Tracked) -> bool:
        """Whether RAM or a tier has, or will have, anything for a request."""
        in_ram = self._with_tail(tracked, self._hits(tracked, 0)[1], 0)
        return in_ram > 0 or self._prefetches.streamable_tokens(tracked.context) > 0

    def answer(self, tracked: Tracked, device_tokens: int) -> tuple[int | None, bool]:
        """The tokens to load, or None to be asked again, and whether it must wait for them."""
        if self._partial and self._partial.must_wait(tracked, device_tokens):
            return None, False
        self._loads.before_lookup(tracked)
        if self._starvation.steps_aside(tracked, self._ram.now):
            return None, False
        tokens = self._tokens(tracked, device_tokens)
        if tokens is None:
            self._deferred_in_step += 1
            return None, False
        if self._admission and self._admission.holds(tracked, device_tokens + tokens):
            tracked.enter(Phase.HELD)
            self._latest[tracked].deferred_since = None
            return None, False
        if not tokens:
            return 0, False
        if self._starvation.load_never_fits(tracked, self._ram.now):
            return 0, False
        if self._partial and not self._partial.may_load(tracked):
            return 0, False
        hit = range(device_tokens, device_tokens + tokens)
        return tokens, self._loads.offer(tracked, hit, self._latest[tracked].is_streamed)

    def _tokens(self, tracked: Tracked, device_tokens: int) -> int | None:
        lookup = self._latest.get(tracked) or self._latest.setdefault(tracked, Lookup())
        lookup.device_tokens = device_tokens
        # First, and cheap: while it has free blocks, vLLM asks about the whole queue in each step.
        if self._prefetches.is_undecided(tracked.context, device_tokens) and self._may_wait(lookup):
            tracked.enter(Phase.PROBING)
            return None
        ready, expected = self._hits(tracked, device_tokens)
        if self._spills.bring(tracked, expected, tracked.loadable_tokens(device_tokens)):
            ready, expected = self._hits(tracked, device_tokens)
        if self._prefetches.asks_again(tracked.context, expected) and self._may_wait(lookup):
            tracked.enter(Phase.PROBING)
            return None
        streamable = self._prefetches.streamable_tokens(tracked.context)
        lookup.is_streamed = streamable > expected
        if lookup.is_streamed:
            ready = expected = streamable
        is_coming = expected > ready or (
            ready > device_tokens and self._follows_load(tracked, lookup)
        )
        if is_coming and self._may_wait(lookup):
            tracked.enter(Phase.READING)
            return None
        if tracked.phase in (Phase.PROBING, Phase.READING, Phase.HELD):
            tracked.enter(Phase.QUEUED)
        lookup.expected_tokens = expected
        if lookup.is_streamed:
            return ready - device_tokens
        return self._with_tail(tracked, ready, device_tokens) - device_tokens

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
        answers = self._ram.answers(keys, tracked.context)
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
        if self._deferred_in_step >= _MOST_DEFERRED_IN_A_STEP:
            return False
        if lookup.deferred_since is None:
            lookup.deferred_since = self._ram.now
        return self._ram.now - lookup.deferred_since < self._timeout_s

    def plan_step(self) -> None:
        self._deferred_in_step = 0

    def take(self, tracked: Tracked) -> Lookup:
        """The request waits no more."""
        return self._latest.pop(tracked, None) or Lookup()

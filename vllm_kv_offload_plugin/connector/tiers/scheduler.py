"""The scheduler half's use of the tiers."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ...cache.costs import Rate
from ...storage.tier import Tier
from ..requests import Tracked
from ..state import Shared
from .backup import Backups
from .orders import TierOrder
from .prefetch import Prefetches
from .state import TierBoard, TierState

# A step with fewer prompt tokens than this says little about the rate of prefill.
_SMALLEST_PREFILL = 32


class TierScheduler:
    def __init__(self, tiers: Sequence[Tier], shared: Shared) -> None:
        self._shared = shared
        self._board = TierBoard(tiers, shared)
        self._prefill_rate = Rate(memory=0.9)
        self._prefetches = Prefetches(self._board, self._prefill_rate)
        self._backups = Backups(self._board)
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)
        self._last_step_end = 0.0
        self._awaits_new_weights = False
        self._weights_may_differ = False

    @property
    def tiers(self) -> list[TierState]:
        return self._board.tiers

    def add_request(self, tracked: Tracked) -> None:
        self._prefetches.add(tracked)

    def may_yet_help(self, tracked: Tracked) -> bool:
        """Part of each lookup."""
        if self._awaits_new_weights:
            # A reset comes before the new weights. A lookup shows that the engine serves again.
            self._awaits_new_weights, self._weights_may_differ = False, True
        return self._prefetches.is_undecided(tracked)

    def note_setbacks(self, tracked: Tracked) -> None:
        self._prefetches.note_setbacks(tracked)

    def admitted(self, tracked: Tracked) -> None:
        self._prefetches.remove(tracked.context)
        self._backups.admitted(tracked)

    def preempted(self, tracked: Tracked) -> None:
        self._backups.preempted(tracked)

    def finished(self, tracked: Tracked) -> None:
        self._prefetches.remove(tracked.context)
        self._backups.finished(tracked)

    def before_stores(self) -> None:
        """Hand what has landed in RAM to the tiers, before new stores can evict it.

        While they keep up, RAM declines nothing: it takes even what it would not keep, in transit.
        """
        if self._board.tiers and not self._awaits_new_weights:
            self._backups.send_ready()
            self._shared.cache.may_decline = not self._backups.has_room

    def plan_step(self, output: Any) -> tuple[list[TierOrder], bool]:
        """The step's orders, and whether workers must first fingerprint their weights again."""
        if not self._board.tiers:
            return [], False
        scheduled = output.num_scheduled_tokens
        drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        is_prefill = (
            output.total_num_scheduled_tokens - len(scheduled) - drafts >= _SMALLEST_PREFILL
        )
        self._steps.append((self._shared.cache.now, output.total_num_scheduled_tokens * is_prefill))
        if self._awaits_new_weights:
            self._backups.clear()
            return [], False
        self._prefetches.plan_step()
        self._backups.note_prompts(scheduled)
        orders, self._board.orders = self._board.orders, []
        weights_may_differ, self._weights_may_differ = self._weights_may_differ, False
        return orders, weights_may_differ

    def end_step(self, clock: Callable[[], float]) -> None:
        if self._steps:
            (planned_at, tokens), now = self._steps.popleft(), clock()
            if tokens:  # Steps overlap with async scheduling and PP.
                self._prefill_rate.add(tokens, now - max(planned_at, self._last_step_end), now)
            self._last_step_end = now

    @property
    def is_busy(self) -> bool:
        return self._backups.is_busy

    def reset(self) -> None:
        self._prefetches.restart()
        self._backups.clear()
        self._awaits_new_weights = not self._shared.settings.weights_are_fixed

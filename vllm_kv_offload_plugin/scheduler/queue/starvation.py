"""vLLM waits for blocks for the first in its queue, even if they will never be free."""

from collections.abc import Collection

from ...vllm.internals import fail_waiting_request
from ..moving.device_blocks import DeviceBlocks
from ..requests import Tracked

_REASON = (
    "KV offloading: stuck copies hold device blocks that this request needs. "
    "Check the device, and restart the engine."
)


class Starvation:
    def __init__(
        self, blocks: DeviceBlocks, lookup_timeout_s: float, copy_timeout_s: float
    ) -> None:
        self._blocks = blocks
        self._lookup_timeout_s = lookup_timeout_s
        self._patience_s = lookup_timeout_s + copy_timeout_s
        self._offered_since: dict[Tracked, float] = {}
        """When an idle device was first offered each request's load."""
        self._had_their_turn: set[Tracked] = set()
        self._stuck_since: dict[Tracked, tuple[int, float]] = {}
        """Each one's progress, and the time, when an idle device first could not take it."""

    def load_never_fits(self, tracked: Tracked, now: float) -> bool:
        """Whether vLLM keeps refusing this request's load on an idle device.

        A load must leave blocks for drafts, and for requests whose own load has failed, which may
        be behind it in the queue. Computing need not.
        """
        if not self._blocks.device_is_idle():
            self._offered_since.pop(tracked, None)
            return False
        return now - self._offered_since.setdefault(tracked, now) > self._lookup_timeout_s

    def steps_aside(self, tracked: Tracked, now: float) -> bool:
        """Whether to defer a lookup while stuck loads hold device blocks.

        The first request in the queue may need those blocks, and vLLM would make all others wait
        behind it. So every second lookup of each request is deferred, which lets the next one try.
        A request that an otherwise idle device can't take is failed in the end.
        """
        if not self._blocks.quarantined_blocks:
            return False
        if self._blocks.device_is_idle() and self._is_starved(tracked, now):
            fail_waiting_request(tracked.request, _REASON)
            return True
        self._had_their_turn ^= {tracked}
        return tracked not in self._had_their_turn

    def nothing_ran(self, requests: Collection[Tracked], now: float) -> None:
        """Fail a request that has loaded its hit, and lacks the blocks to go on.

        vLLM does not look such a request up again, so `steps_aside` never sees it.
        """
        if not self._blocks.quarantined_blocks:
            return
        if any(tracked.request.status.name == "RUNNING" for tracked in requests):
            return
        for tracked in requests:
            request = tracked.request
            waits = request.status.name in ("WAITING", "PREEMPTED")
            if waits and request.num_computed_tokens and self._is_starved(tracked, now):
                fail_waiting_request(request, _REASON)
                return

    def _is_starved(self, tracked: Tracked, now: float) -> bool:
        progress = tracked.request.num_tokens + tracked.request.num_computed_tokens
        stuck = self._stuck_since.get(tracked)
        if stuck is None or stuck[0] != progress:
            stuck = self._stuck_since[tracked] = (progress, now)
        return now - stuck[1] > self._patience_s

    def allocated(self, tracked: Tracked) -> None:
        self._offered_since.pop(tracked, None)
        self._had_their_turn.discard(tracked)

    def finished(self, tracked: Tracked) -> None:
        self.allocated(tracked)
        self._stuck_since.pop(tracked, None)

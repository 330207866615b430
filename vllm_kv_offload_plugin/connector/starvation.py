"""vLLM waits for room for the first in its queue, even if that room will never come."""

from collections.abc import Collection

from vllm.v1.request import RequestStatus

from . import compat
from .requests import Tracked
from .state import Shared

_REASON = (
    "KV offloading: stuck copies hold device blocks that this request needs. "
    "Check the device, and restart the engine."
)


class Starvation:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._patience_s = shared.settings.lookup_timeout_s + shared.settings.transfer_timeout_s

    def load_never_fits(self, tracked: Tracked) -> bool:
        """Whether vLLM keeps refusing this request's load on an idle device.

        A load must leave room for drafts, and for requests whose own load has failed, which may
        be behind it in the queue. Computing need not.
        """
        shared = self._shared
        if not shared.pins.device_is_idle():
            tracked.offered_since = None
            return False
        if tracked.offered_since is None:
            tracked.offered_since = shared.cache.now
        return shared.cache.now - tracked.offered_since > shared.settings.lookup_timeout_s

    def steps_aside(self, tracked: Tracked) -> bool:
        """In a quarantine, one with no room lets others pass every second step, then fails."""
        if self._shared.pins.device_is_idle() and self._is_starved(tracked):
            compat.fail_waiting_request(tracked.request, _REASON)
            return True
        tracked.had_its_turn = not tracked.had_its_turn
        return not tracked.had_its_turn

    def nothing_ran(self, requests: Collection[Tracked]) -> None:
        """In a quarantine, one that holds loaded blocks and needs more is not looked up again."""
        if any(tracked.request.status == RequestStatus.RUNNING for tracked in requests):
            return
        for tracked in requests:
            request = tracked.request
            waits = request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
            if waits and request.num_computed_tokens and self._is_starved(tracked):
                compat.fail_waiting_request(request, _REASON)
                return

    def _is_starved(self, tracked: Tracked) -> bool:
        now, request = self._shared.cache.now, tracked.request
        progress = request.num_tokens + request.num_computed_tokens
        if tracked.starved is None or tracked.starved[0] != progress:
            tracked.starved = (progress, now)
        return now - tracked.starved[1] > self._patience_s

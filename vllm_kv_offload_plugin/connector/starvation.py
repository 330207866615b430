"""vLLM waits for room for the first in its queue, which quarantine may withhold for ever."""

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
    """Call it only while device blocks are in quarantine."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._patience_s = shared.settings.lookup_timeout_s + shared.settings.transfer_timeout_s

    def steps_aside(self, tracked: Tracked) -> bool:
        """One that found no room lets the others pass on every second step, and fails last."""
        if self._shared.pins.only_quarantine_is_in_use() and self._is_starved(tracked):
            compat.fail_waiting_request(tracked.request, _REASON)
            return True
        tracked.had_its_turn = not tracked.had_its_turn
        return not tracked.had_its_turn

    def nothing_ran(self, requests: Collection[Tracked]) -> None:
        """One that holds loaded blocks, and finds no more, is never looked up again."""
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

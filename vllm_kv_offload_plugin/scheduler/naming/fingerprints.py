"""Makes sure that cached KV is served only to the weights, adapters and media that computed it.

vLLM trusts names that hold only until its prefix cache is reset, and our cache outlives that. So
after a reset the workers check their weights, and lookups wait for the answer. The check is made
at the next lookup, since some trainers reset first and update afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum

from ...jobs import Job, JobTable
from ...logs import logger
from ...messages import BASE_WEIGHTS, Check, CheckWeights, FoundWeights, Handshake, RenameRecords
from ...vllm.internals import ResetCounter
from ...vllm.protocols import DeviceCache
from ..requests import Tracked
from .adapters import AdapterContents
from .media import MediaContents


class _Due(IntEnum):
    NOTHING = 0
    SAMPLE = 1
    """Nobody has announced new weights, but vLLM would not have needed to be told."""
    EVERY_BYTE = 2


class Fingerprints:
    def __init__(
        self,
        device: DeviceCache,
        jobs: JobTable,
        handshake: Handshake,
        requests: Mapping[str, Tracked],
        timeout_s: float,
        empty_ram: Callable[[], None],
        requeue: Callable[[Tracked], None],
    ) -> None:
        """`empty_ram` cancels all that has not been sent to the workers, and calls `emptied`.

        `requeue` starts a waiting request's prefetch anew, since its keys or limits have changed.
        """
        self._device, self._jobs, self._live = device, jobs, requests
        self._timeout_s, self._empty_ram, self._requeue = timeout_s, empty_ram, requeue
        self._weights_may_change = handshake.checks_weights
        self._resets = ResetCounter(device.block_pool)
        self._checks: list[Check] = []
        self._adapters = AdapterContents(jobs, self._checks, requests, device.enable_caching)
        self._media = MediaContents(handshake.media, requests, device.block_pool.num_gpu_blocks)
        self._due = self._last_due = _Due.SAMPLE
        self._is_empty = True
        self._has_computed = False
        self._awaited: _WeightsJob | None = None
        self._latest: _WeightsJob | None = None

    @property
    def may_use_tiers(self) -> bool:
        """Not from the emptying of RAM to the next lookup: the weights may be about to change."""
        return not (self._is_empty and self._weights_may_change)

    def use_tiers_at_once(self) -> None:
        """RAM is filled before the first lookup, which then waits for the check of the weights."""
        self._is_empty = False

    def add_request(self, tracked: Tracked) -> None:
        """Before anything asks for its keys."""
        if tracked.request.mm_features:
            self._media.name(tracked)
        if tracked.request.lora_request:
            self._notice_reset()
            self._adapters.name_if_known(tracked)

    def must_wait(self, tracked: Tracked, now: float) -> bool:
        """The first thing in each lookup. No job is awaited for longer than the timeout."""
        self._notice_reset()
        waits = self._weights_may_change and self._awaits_weights(now)
        if tracked.request.lora_request:
            waits |= self._adapters.must_wait(tracked, now, self._timeout_s, self._requeue)
        if tracked.request.mm_features and self._latest and not waits:
            return self._awaits_media(tracked, self._latest, now)
        return waits

    def _awaits_media(self, tracked: Tracked, job: "_WeightsJob", now: float) -> bool:
        if not job.is_done and now < job.deadline:
            return True
        for item in tracked.request.mm_features:
            if not job.is_done or item.identifier in job.outdated_media:
                tracked.stop_offloading_at(item.mm_position.offset)
        return False

    def _awaits_weights(self, now: float) -> bool:
        if self._due:
            job = _WeightsJob(self._jobs, now + self._timeout_s, self._checks, self._is_empty)
            self._checks.append(CheckWeights(job.id, self._due is _Due.EVERY_BYTE, self._is_empty))
            self._latest = job
            # An empty RAM has nothing to doubt, and the workers hold back the tiers' orders.
            self._awaited = None if self._is_empty else job
            self._last_due, self._due = self._due, _Due.NOTHING
            self._is_empty = self._has_computed = False
        if (awaited := self._awaited) is None:
            return False
        if awaited.is_done and not awaited.found_change:
            self._awaited = None
            return False
        if awaited.is_done or now >= awaited.deadline:
            logger.info("The weights may have changed, so the KV in RAM is dropped.")
            self._empty_ram()
            self._due = _Due.SAMPLE  # The workers have read the new weights already.
        return True

    def _notice_reset(self) -> None:
        if self._resets.has_risen():
            self._due = _Due.EVERY_BYTE
            self._adapters.device_was_reset()

    def finish_request(self, tracked: Tracked) -> None:
        """While vLLM caches nothing, a trainer need not reset it after an update."""
        self._has_computed |= tracked.request.num_computed_tokens > 0
        if self._live or (self._device.enable_caching and self._has_computed):
            return
        self._due = max(self._due, _Due.SAMPLE if self._has_computed else self._last_due)
        self._adapters.ask_again()

    def emptied(self) -> None:
        """RAM has been emptied, for whatever reason."""
        self._notice_reset()
        self._is_empty, self._due, self._awaited = True, _Due.EVERY_BYTE, None
        self._adapters.ask_again()
        for tracked in self._live.values():
            if tracked.request.num_computed_tokens:  # It goes on from KV of before.
                tracked.max_offload_tokens = 0

    def note_changes(self, changed: Sequence[int]) -> None:
        """What changed under a running engine. Call it before that step's jobs are ended."""
        self._notice_reset()
        if BASE_WEIGHTS in changed:
            # vLLM would go on to hit on the old KV, and we would store what comes of that.
            pool = self._device.block_pool
            pool.evict_blocks(set(range(1, pool.num_gpu_blocks)))
        elif not self._adapters.have_named(changed):
            return
        logger.info("Weights were changed with no reset, so the KV in RAM is dropped.")
        self._empty_ram()

    def take_checks(self) -> Sequence[Check]:
        """For this step's orders."""
        checks = self._checks[:]
        self._checks.clear()
        return checks


class _WeightsJob:
    """Workers can't ask each other what they have found: pipeline stages are at different steps."""

    def __init__(self, jobs: JobTable, deadline: float, checks: list[Check], renames: bool) -> None:
        self.id, self.deadline = jobs.add(self._finish), deadline
        self.is_done = self.found_change = False
        self.outdated_media: frozenset[str] = frozenset()
        self._checks, self._renames = checks, renames

    def _finish(self, job: Job) -> None:
        found: list[FoundWeights] = [report.detail for report in job.reports]
        found.sort(key=lambda own: own.rank)
        self.is_done, self.found_change = True, any(own.has_changed for own in found)
        self.outdated_media = frozenset().union(*(own.outdated_media for own in found))
        if self._renames and len(found) > 1:
            self._checks.append(RenameRecords(self.id, [own.fingerprint for own in found]))

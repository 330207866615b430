"""Tells the scheduler half whether this worker's weights and adapters are still what they were."""

from collections.abc import Callable, Sequence

from ..jobs import JobEnd, Report
from ..logs import logger
from ..messages import BASE_WEIGHTS, Check, CheckAdapter, CheckWeights, FoundWeights
from .adapters import AdapterDigests
from .identity import Identity
from .ranks import Peers
from .tiers import TierWorker


class Weights:
    """What is known of the weights in this worker's memory."""

    def __init__(
        self, identity: Identity, encoded_media: Callable[[], set[str]], peers: Peers
    ) -> None:
        """Every worker makes one at the same time."""
        self._identity, self._rank = identity, peers.rank
        self._has_all_experts = len(peers.gather_experts(None)) == 1
        self._sample: bytes | None = identity.sample()
        self.fingerprint = identity()
        self.has_changed = False
        self._encoded_media = encoded_media
        self.outdated_media: frozenset[str] = frozenset()

    def look(self, at_every_byte: bool) -> None:
        sample = self._identity.sample()
        if sample == self._sample and not at_every_byte:
            return
        before, self._sample = self.fingerprint, sample
        self.fingerprint = self._identity() if self._has_all_experts else None
        encoded = frozenset(self._encoded_media())  # A plain reset leaves these.
        if self.fingerprint is None or self.fingerprint != before:
            self.has_changed, self.outdated_media = True, encoded
        else:
            self.outdated_media &= encoded
        if before and not self._has_all_experts and self._rank == 0:
            logger.warning(
                "No KV tier is used from now on, and each reset empties RAM: other replicas hold "
                "some of the experts, and may have new weights. If they never do, set "
                "weights_are_fixed."
            )

    def differ_from_sample(self) -> bool:
        """True only once, until the next `look`."""
        if self._sample is None or self._sample == self._identity.sample():
            return False
        self._sample = None
        return True


class Checks:
    def __init__(
        self,
        weights: Weights | None,
        adapters: AdapterDigests | None,
        tiers: TierWorker | None,
        peers: Peers,
        shortest_update_s: float,
        clock: Callable[[], float],
    ) -> None:
        """No `weights` if they are fixed. An update takes at least `shortest_update_s`."""
        self._weights, self._adapters, self._tiers, self._peers = weights, adapters, tiers, peers
        self._shortest_update_s, self._clock = shortest_update_s, clock
        self._idle_since: float | None = clock()
        self._has_paused = False
        self._changed: list[int] = []

    def start_step(self) -> None:
        if self._idle_since is not None:
            self._has_paused |= self._clock() - self._idle_since >= self._shortest_update_s
        self._idle_since = None

    def run(self, checks: Sequence[Check]) -> list[Report]:
        """Before the step's orders for tiers."""
        reports = []
        for check in checks:
            if isinstance(check, CheckWeights):
                reports.append(self._check_weights(check))
            elif isinstance(check, CheckAdapter):
                content = self._adapters and self._adapters.of(check.lora)
                end = JobEnd.DONE if content else JobEnd.FAILED
                reports.append(Report(check.job_id, end, detail=content))
            elif self._tiers:
                self._tiers.rename(check.job_id, check.fingerprints)
        return reports

    def _check_weights(self, check: CheckWeights) -> Report:
        weights = self._weights
        assert weights is not None
        weights.look(check.reads_every_byte)
        self._has_paused = False
        detail = FoundWeights(
            self._peers.rank, weights.fingerprint, weights.has_changed, weights.outdated_media
        )
        if check.renames:
            weights.has_changed = False
            if self._tiers:
                self._tiers.hold_orders(check.job_id)
                if self._peers.total == 1:
                    self._tiers.rename(check.job_id, [weights.fingerprint])
        return Report(check.job_id, JobEnd.DONE, detail=detail)

    def before_stores(self) -> None:
        """Some trainers update between two steps and never reset. That KV must not be published."""
        if self._has_paused and self._weights and self._weights.differ_from_sample():
            self._changed.append(BASE_WEIGHTS)
        self._has_paused = False

    def end_step(self) -> list[int]:
        """Returns what has changed unannounced."""
        changed, self._changed = self._changed, []
        if self._idle_since is None:  # Or else this is a poll between two steps.
            self._idle_since = self._clock()
        return changed + self._adapters.take_changed() if self._adapters else changed

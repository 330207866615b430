"""Load or recompute: compares a tier's measured rate with the engine's."""

from collections.abc import Iterable

_SLOWER_BY_FACTOR = 2.0
_SLOWER_BY_S = 0.25
# A tier that is always skipped would never be measured again.
_REMEASURE_AFTER_S = 30.0


class Rate:
    """Amount a second, weighted towards recent and long measurements."""

    def __init__(self, memory: float) -> None:
        """Each measurement scales down the weight of those before it by `memory`."""
        self._memory = memory
        self._amount = 0.0
        self._seconds = 0.0
        self.measured_at = float("-inf")

    def add(self, amount: float, seconds: float, now: float) -> None:
        memory = self._memory if now - self.measured_at < _REMEASURE_AFTER_S else 0.0
        self._amount = self._amount * memory + amount
        self._seconds = self._seconds * memory + seconds
        self.measured_at = now

    def seconds_for(self, amount: float) -> float | None:
        return amount * self._seconds / self._amount if self._amount else None


def is_load_too_slow(
    reads: Iterable[tuple[Rate, float]], prefill: Rate, tokens: int, now: float
) -> bool:
    """Whether computing `tokens` clearly beats `reads`. When in doubt, load."""
    compute_s = prefill.seconds_for(tokens)
    load_s = 0.0
    for rate, amount in reads:
        if now - rate.measured_at < _REMEASURE_AFTER_S:
            load_s += rate.seconds_for(amount) or 0.0
    return compute_s is not None and load_s >= max(
        _SLOWER_BY_FACTOR * compute_s, compute_s + _SLOWER_BY_S
    )

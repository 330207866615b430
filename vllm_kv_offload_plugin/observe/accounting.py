"""Works out each request's breakdown, counts it, and finds the cause if nothing ever hits."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..cache.forecast.other_sizes import FACTORS
from ..cache.keys import Keys
from ..cache.ram import Ram
from . import metrics
from .advice import why_nothing_loads
from .breakdown import RAM, Breakdown, Reason, Setback

_MISS_SERIES = {reason: metrics.series(metrics.MISSED_TOKENS, reason) for reason in Reason}
_ESTIMATE_SERIES = {f: metrics.series(metrics.ESTIMATED_HITS, f"{f:g}") for f in FACTORS}
_FEWEST_REQUESTS_TO_ADVISE, _ESTIMATED_EVERY = 50, 64


class Start(NamedTuple):
    """A request as it first gets device blocks. The numbers are tokens from its beginning."""

    keys: Keys
    prompt: int
    device_hit: int
    hit: int
    """With what is being loaded."""
    expected_hit: int
    """Had it waited for all that was on its way to RAM."""
    allowed_hit: int
    """By its own parameters."""


class Accounting:
    def __init__(self, ram: Ram, tally: metrics.Tally, warn: Callable[..., None] | None) -> None:
        """`warn` is told once if RAM fills up without a single hit."""
        self._ram = ram
        self._tally = tally
        self._warn = warn
        self._started = self._requests = self._device_tokens = 0
        self._misses: Counter[Reason] = Counter()

    def started(self, breakdown: Breakdown, start: Start) -> None:
        """Call it before the cache counts the request as seen."""
        size = self._ram.layout.chunk_tokens
        breakdown.credit_hits(start.device_hit, start.hit)
        self._estimate_other_sizes(start, breakdown.device + breakdown.hits.get(RAM, 0))
        done, usable = start.hit, (start.prompt - 1) // size * size
        if done < usable:
            for reason, end in self._setbacks(breakdown, start, usable):
                if (tokens := min(end, usable) - done) > 0:
                    breakdown.misses[reason] = breakdown.misses.get(reason, 0) + tokens
                    done += tokens
        if done < start.prompt:
            breakdown.misses[Reason.LAST_CHUNK] = start.prompt - done

    def _estimate_other_sizes(self, start: Start, hit: int) -> None:
        sizes, chunk_tokens = self._ram.other_sizes, self._ram.layout.chunk_tokens
        sizes.started(start.keys, hit / chunk_tokens, start.prompt / chunk_tokens)
        self._started += 1
        for factor, ratio in () if self._started % _ESTIMATED_EVERY else sizes.hit_ratios().items():
            self._tally.set(_ESTIMATE_SERIES[factor], ratio)

    def _setbacks(self, breakdown: Breakdown, start: Start, usable: int) -> list[Setback]:
        """The reasons in their order of precedence."""
        size = self._ram.layout.chunk_tokens
        allowed = min(usable, start.allowed_hit // size * size)
        found = [(Reason.TOO_SLOW, start.expected_hit), *breakdown.setbacks]
        past = self._ram.history.past(start.keys, start.hit)
        found.append((Reason.NO_RESUME_POINT, past.attention_end))
        for run in past.runs:
            found.append((Reason.EVICTED, run.stored_end))
            found.append((Reason.TOO_SLOW if run.is_coming else Reason.DECLINED, run.asked_end))
        unknown = Reason.NOT_ASKED if breakdown.has_skipped_tiers else Reason.NEVER_SEEN
        found = [(reason, min(end, allowed)) for reason, end in found if end > start.hit]
        return [*found, (unknown, allowed), (Reason.REQUEST_LIMIT, usable)]

    def load_failed(self, breakdown: Breakdown) -> None:
        if not breakdown.is_final and (lost := sum(breakdown.hits.values())):
            breakdown.misses[Reason.TIER_FAULT] = breakdown.misses.get(Reason.TIER_FAULT, 0) + lost
            breakdown.hits.clear()

    def ran(self, breakdown: Breakdown, computed: int) -> None:
        """Count the request at its first step, when its load is known to have worked."""
        breakdown.is_final = True
        breakdown.credit_device(computed)
        if breakdown.device:
            self._tally.add(metrics.DEVICE_HIT_TOKENS, breakdown.device)
        for label, tokens in breakdown.hits.items():
            self._tally.add(metrics.series(metrics.HIT_TOKENS, label), tokens)
            self._warn = None
        for reason, tokens in breakdown.misses.items():
            self._tally.add(_MISS_SERIES[reason], tokens)
        if self._warn:
            self._requests += 1
            self._device_tokens += breakdown.device
            for reason, tokens in breakdown.misses.items():
                self._misses[reason] += tokens
            is_full = self._ram.slots.stored_frames >= self._ram.total_frames
            if is_full and self._requests >= _FEWEST_REQUESTS_TO_ADVISE:
                self._warn(
                    "KV offloading has stored as much as RAM holds, for %d requests, and has "
                    "loaded nothing. Likely cause: %s. vllm:kv_offload_missed_tokens has the "
                    "details.",
                    self._requests,
                    why_nothing_loads(self._misses, self._device_tokens),
                )
                self._warn = None

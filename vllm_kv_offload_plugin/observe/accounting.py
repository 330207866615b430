"""Works out each request's breakdown, counts it, and finds the cause if nothing ever hits."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..cache.keys import Keys
from ..cache.ram import Ram
from . import metrics
from .breakdown import Breakdown, Reason, Setback

_MISS_SERIES = {reason: metrics.series(metrics.MISSED_TOKENS, reason) for reason in Reason}
_FEWEST_REQUESTS_TO_ADVISE = 50
_ADVICE = {
    Reason.NEVER_SEEN: "no prompt repeats an earlier one's start. Look for a time or an id early "
    "in the prompt, a cache_salt for each request, or a router that scatters a chat's turns",
    Reason.EVICTED: "KV is evicted before it is asked for again. Raise cpu_bytes_to_use, or add a "
    "tier; `kv-offload plan` says by how much",
    Reason.DECLINED: "the prompts that come back were not stored. Check store_threshold, "
    "tenant_quotas and max_offload_tokens, or raise cpu_bytes_to_use",
    Reason.NO_RESUME_POINT: "prompts part from earlier ones where no window or state was kept. "
    "Check whether the chat template rewrites earlier turns",
    Reason.TOO_SLOW: "KV does not arrive in time. Check the tiers' rates with `kv-offload bench`, "
    "and lookup_timeout_s",
    Reason.NOT_ASKED: "prompts are too short to wait for the tiers. See tier_min_tokens",
    Reason.TIER_FAULT: "tiers or copies fail. See the earlier warnings, and `kv-offload check`",
    Reason.REQUEST_LIMIT: "requests forbid it, as by max_load_tokens or prompt_logprobs",
    Reason.LAST_CHUNK: "prompts are short beside a chunk. Lower blocks_per_chunk or block_size",
}
_DEVICE_ADVICE = (
    "the device's own cache holds all that comes back. Offloading helps only once it doesn't"
)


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
        self._requests = self._device_tokens = 0
        self._misses: Counter[Reason] = Counter()

    def started(self, breakdown: Breakdown, start: Start) -> None:
        """Call it before the cache counts the request as seen."""
        size = self._ram.layout.chunk_tokens
        breakdown.credit_hits(start.device_hit, start.hit)
        done, usable = start.hit, (start.prompt - 1) // size * size
        if done < usable:
            for reason, end in self._setbacks(breakdown, start, usable):
                if (tokens := min(end, usable) - done) > 0:
                    breakdown.misses[reason] = breakdown.misses.get(reason, 0) + tokens
                    done += tokens
        if done < start.prompt:
            breakdown.misses[Reason.LAST_CHUNK] = start.prompt - done

    def _setbacks(self, breakdown: Breakdown, start: Start, usable: int) -> Iterator[Setback]:
        """The reasons in their order of precedence."""
        size = self._ram.layout.chunk_tokens
        allowed = min(usable, start.allowed_hit // size * size)
        late = Setback(Reason.TOO_SLOW, start.expected_hit)
        for reason, end in (late, *breakdown.setbacks, *self._in_ram(start)):
            yield Setback(reason, min(end, allowed))
        unknown = Reason.NOT_ASKED if breakdown.has_skipped_tiers else Reason.NEVER_SEEN
        yield Setback(unknown, allowed)
        yield Setback(Reason.REQUEST_LIMIT, usable)

    def _in_ram(self, start: Start) -> Iterator[Setback]:
        if history := self._ram.history.past(start.keys, start.hit):
            yield Setback(Reason.NO_RESUME_POINT, history.attention_end)
            for run in history.runs:
                yield Setback(Reason.EVICTED, run.stored_end)
                yield Setback(Reason.TOO_SLOW if run.is_coming else Reason.DECLINED, run.asked_end)

    def load_failed(self, breakdown: Breakdown) -> None:
        if not breakdown.is_final and (lost := sum(breakdown.hits.values())):
            breakdown.misses[Reason.TIER_FAULT] = breakdown.misses.get(Reason.TIER_FAULT, 0) + lost
            breakdown.hits.clear()

    def ran(self, breakdown: Breakdown, computed: int) -> None:
        """Count the request at its first step, when its load is known to have worked."""
        if breakdown.is_final:
            return
        breakdown.is_final = True
        breakdown.credit_device(computed)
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
                    self._likely_cause(),
                )
                self._warn = None

    def _likely_cause(self) -> str:
        # Every first prompt is new, and every prompt has a last chunk, so others come first.
        usual = (Reason.NEVER_SEEN, Reason.LAST_CHUNK)
        causes = {_ADVICE[r]: tokens for r, tokens in self._misses.items() if r not in usual}
        causes[_DEVICE_ADVICE] = self._device_tokens
        advice = max(causes, key=causes.__getitem__)
        if causes[advice] < self._misses.total() / 10:
            return _ADVICE[max(usual, key=self._misses.__getitem__)]
        return advice

"""Works out each request's outcome, counts it, and tells the operator and the client."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakSet

from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..cache.lookup import Answer
from ..cache.tree import Run
from ..logs import ThrottledWarning, logger
from . import metrics
from .outcomes import RAM, Reason, Stretch
from .requests import Tracked
from .state import Shared

_FEWEST_REQUESTS_TO_WARN = 50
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
    Reason.TIER_FAULT: "tiers or copies fail. See the earlier warnings, and `kv-offload check`",
    Reason.REQUEST_LIMIT: "requests forbid it, as by max_load_tokens or prompt_logprobs",
    Reason.LAST_CHUNK: "prompts are short beside a chunk. Lower blocks_per_chunk or block_size",
}
_DEVICE_ADVICE = (
    "the device's own cache holds all that comes back. Offloading helps only once it doesn't, and "
    "only if cpu_bytes_to_use exceeds it"
)

# MultiConnector raises if two of its connectors answer with the same key.
_EXPLAINED: WeakSet[Any] = WeakSet()


class Accounting:
    def __init__(self, shared: Shared, localities: Mapping[str, str | None]) -> None:
        """`localities` has each tier's, by its label."""
        self._sources = {RAM: CacheHitSource.HOST} | {
            label: CacheHitSource.EXTERNAL_UNSPECIFIED if where == "REMOTE" else CacheHitSource.DISK
            for label, where in localities.items()
        }
        self._shared = shared
        self._chunk_tokens = shared.model.layout.chunk_tokens
        self._hit_series = {t: metrics.series(metrics.HIT_TOKENS, t) for t in self._sources}
        self._miss_series = {r: metrics.series(metrics.MISSED_TOKENS, r) for r in Reason}
        for name in (*self._hit_series.values(), *self._miss_series.values()):
            shared.tally.add(name, 0)  # So that its first increase shows in a rate.
        self._warn = ThrottledWarning()
        self._awaits_first_hit = shared.settings.access_mode == "readwrite"
        self._requests = self._device_tokens = 0
        self._misses: Counter[Reason] = Counter()

    def admitted(self, tracked: Tracked, loaded: int) -> None:
        """At its first admission, before the cache counts it as seen."""
        outcome, prompt = tracked.outcome, tracked.request.num_prompt_tokens
        outcome.device = tracked.device_tokens
        done = outcome.device + loaded
        if loaded:
            for label, read in outcome.reads:
                if tokens := len(range(max(read.start, outcome.device), min(read.stop, done))):
                    outcome.hits[label] = outcome.hits.get(label, 0) + tokens
            if from_ram := loaded - sum(outcome.hits.values()):
                outcome.hits[RAM] = from_ram
        usable = (prompt - 1) // self._chunk_tokens * self._chunk_tokens
        if done < usable:
            for reason, end in self._stretches(tracked, done, usable):
                if (tokens := min(end, usable) - done) > 0:
                    outcome.misses[reason] = outcome.misses.get(reason, 0) + tokens
                    done += tokens
        if done < prompt:
            outcome.misses[Reason.LAST_CHUNK] = prompt - done

    def _stretches(self, tracked: Tracked, hit: int, usable: int) -> Iterator[Stretch]:
        """The reasons in their order of precedence."""
        size = self._chunk_tokens
        allowed = min(usable, (tracked.device_tokens + tracked.max_load_tokens) // size * size)
        if not tracked.request.skip_reading_external_kv:
            late = Stretch(Reason.TOO_SLOW, tracked.expected_tokens)
            for reason, end in (late, *tracked.outcome.setbacks, *self._in_ram(tracked, hit)):
                yield Stretch(reason, min(end, allowed))
            yield Stretch(Reason.NEVER_SEEN, allowed)
        yield Stretch(Reason.REQUEST_LIMIT, usable)

    def _in_ram(self, tracked: Tracked, hit: int) -> Iterator[Stretch]:
        shared, size = self._shared, self._chunk_tokens
        index, keys = shared.cache.index, shared.keys(tracked)
        tip, known = index.root.follow(keys, len(keys))
        if known * size <= hit:
            return
        groups = shared.model.layout.groups
        dense_ends = [
            (index.answers(tip, g.index) + bytes([Answer.MISS])).index(Answer.MISS) * g.block_tokens
            for g in groups
            if not g.is_sparse
        ]
        if len(dense_ends) < len(groups):
            held = max((run.start + run.resident for run in tip.path() if run.resident), default=0)
            yield Stretch(Reason.NO_RESUME_POINT, min(held * size, known * size, *dense_ends))
        coming = self._end_of_coming(tip)
        for run in tip.path():
            end = min(run.end, known) * size
            yield Stretch(Reason.EVICTED, min(run.stored_end * size, end))
            if run.sightings:
                yield Stretch(Reason.TOO_SLOW if run.end <= coming else Reason.DECLINED, end)

    def _end_of_coming(self, tip: Run) -> int:
        """How far the path may yet be stored by requests that are still being computed."""
        unstored = [run for run in tip.path() if run.users and run.resident < run.length]
        end = 0
        for lease in self._shared.cache.leases.values() if unstored else ():
            if lease.sighting and lease.sighting.admitted > end:
                run = lease.tip
                while run.parent and run.end > unstored[0].start and run not in unstored:
                    run = run.parent
                if run in unstored:
                    end = max(end, min(run.end, lease.sighting.admitted))
        return end

    def hit_sources(self, tracked: Tracked) -> dict[CacheHitSource, int]:
        sources: Counter[CacheHitSource] = Counter()
        for label, tokens in tracked.outcome.hits.items():
            sources[self._sources[label]] += tokens
        return dict(sources)

    def load_failed(self, tracked: Tracked) -> None:
        outcome = tracked.outcome
        if lost := sum(outcome.hits.values()):
            outcome.misses[Reason.TIER_FAULT] = outcome.misses.get(Reason.TIER_FAULT, 0) + lost
            outcome.hits.clear()

    def count(self, tracked: Tracked, computed: int) -> None:
        """At its first step, when its load is known to have worked."""
        outcome, add = tracked.outcome, self._shared.tally.add
        tracked.is_counted = True
        outcome.credit_device(computed)
        for label, tokens in outcome.hits.items():
            add(self._hit_series[label], tokens)
            self._awaits_first_hit = False
        for reason, tokens in outcome.misses.items():
            add(self._miss_series[reason], tokens)
        if self._awaits_first_hit:
            self._requests += 1
            self._device_tokens += outcome.device
            for reason, tokens in outcome.misses.items():
                self._misses[reason] += tokens
            self._warn_if_never_read()

    def _warn_if_never_read(self) -> None:
        shared = self._shared
        if (
            self._requests < _FEWEST_REQUESTS_TO_WARN
            or shared.stored_frames < shared.cache.pool.total
        ):
            return
        self._awaits_first_hit = False
        # Every first prompt is new, and every prompt has a last chunk, so others come first.
        usual, total = (Reason.NEVER_SEEN, Reason.LAST_CHUNK), self._misses.total()
        causes = {_ADVICE[r]: tokens for r, tokens in self._misses.items() if r not in usual}
        causes[_DEVICE_ADVICE] = self._device_tokens
        advice = max(causes, key=causes.__getitem__)
        if causes[advice] < total / 10:
            advice = _ADVICE[max(usual, key=self._misses.__getitem__)]
        logger.warning(
            "KV offloading has stored as much as RAM holds, for %d requests, and has loaded "
            "nothing. Likely cause: %s. vllm:kv_offload_missed_tokens has the details.",
            self._requests,
            advice,
        )

    def explain(self, tracked: Tracked) -> dict[str, Any] | None:
        """For the `kv_transfer_params` of the response."""
        if tracked.context.kv_transfer_params.get("explain") is not True:
            return None
        if not self._shared.settings.allow_explain:
            self._warn("Ignoring explain in kv_transfer_params, since allow_explain is not set.")
            return None
        if not tracked.is_counted or tracked.request in _EXPLAINED:
            return None
        _EXPLAINED.add(tracked.request)
        outcome = tracked.outcome
        misses = {reason.value: tokens for reason, tokens in outcome.misses.items()}
        return {
            "explain": {
                "prompt_tokens": outcome.device + sum(outcome.hits.values()) + sum(misses.values()),
                "device_hit_tokens": outcome.device,
                "hit_tokens": dict(outcome.hits),
                "missed_tokens": misses,
            }
        }

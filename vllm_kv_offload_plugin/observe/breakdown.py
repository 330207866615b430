"""What became of each token of a prompt: where it was found, or why it was computed."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

RAM = "0:primary"
"""As vLLM's own connector names its first tier."""


class Reason(StrEnum):
    NEVER_SEEN = "never_seen"
    EVICTED = "evicted"
    DECLINED = "declined"
    NO_RESUME_POINT = "no_resume_point"
    TOO_SLOW = "too_slow"
    NOT_ASKED = "not_asked"
    TIER_FAULT = "tier_fault"
    REQUEST_LIMIT = "request_limit"
    LAST_CHUNK = "last_chunk"


class Release(StrEnum):
    """Why a request that admission had held was let go."""

    FITS = "fits"
    IDLE = "idle"
    TURN = "turn"
    MAX_HOLD = "max_hold"


class Hold(NamedTuple):
    seconds: float
    gpu_share: float
    """What its start would have taken of the GPU, at most, for computing others' KV again."""
    released: Release

    def for_client(self) -> dict[str, object]:
        seconds, share = round(self.seconds, 3), round(self.gpu_share, 3)
        return {"seconds": seconds, "gpu_share": share, "released": self.released.value}


Setback = tuple[Reason, int]
"""A reason, and the end of the tokens for which it holds, unless an earlier one explains them."""


@dataclass(slots=True)
class Breakdown:
    """The tokens in `device`, `hits` and `misses` add up to the prompt's."""

    device: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    """By tier."""
    misses: dict[Reason, int] = field(default_factory=dict)
    prefill_seconds: float | None = None
    """What computing its `hits` would have taken, if the engine's speed is known."""
    loading_seconds: float = 0.0
    hold: Hold | None = None
    has_skipped_tiers: bool = False
    """Whether it went on without their answers, as one does that has little to gain."""
    is_final: bool = False
    """Whether the request has begun to run, after which nothing here changes."""
    reads: list[tuple[str, range]] = field(default_factory=list)
    """Tokens that were ordered from a tier while the request waited, by the tier's label."""
    setbacks: list[Setback] = field(default_factory=list)
    """What went wrong while it waited."""

    def note(self, reason: Reason, end: int) -> None:
        """If tokens below `end` are missed, this is why. An earlier note goes first."""
        self.setbacks.append((reason, end))

    def was_read(self, label: str, tokens: range) -> None:
        """These came from this tier, whichever they were ordered from."""
        if any(own == label and read.start < tokens.stop <= read.stop for own, read in self.reads):
            return
        self.reads = [
            (other, rest)
            for other, read in self.reads
            for rest in (
                range(read.start, min(read.stop, tokens.start)),
                range(max(read.start, tokens.stop), read.stop),
            )
            if rest
        ]
        self.reads.append((label, tokens))

    def credit_hits(self, device_hit: int, hit: int) -> None:
        self.device = device_hit
        for label, read in self.reads:
            if tokens := len(range(max(read.start, device_hit), min(read.stop, hit))):
                self.hits[label] = self.hits.get(label, 0) + tokens
        if from_ram := hit - device_hit - sum(self.hits.values()):
            self.hits[RAM] = from_ram

    def credit_device(self, computed: int) -> None:
        """Correct the misses, once vLLM says that the request starts with `computed` tokens.

        Say we loaded nothing, and counted 500 tokens as missed, but another connector loaded 400
        of them. Those move from the first misses to `device`.
        """
        surplus = computed - self.device - sum(self.hits.values())
        while surplus > 0 and self.misses:
            reason, tokens = next(iter(self.misses.items()))
            taken = min(tokens, surplus)
            self.device += taken
            surplus -= taken
            self.misses[reason] -= taken
            if taken == tokens:
                del self.misses[reason]

    def for_client(self) -> dict[str, object]:
        told: dict[str, object] = {
            "prompt_tokens": self.device + sum(self.hits.values()) + sum(self.misses.values()),
            "device_hit_tokens": self.device,
            "hit_tokens": dict(self.hits),
            "missed_tokens": {reason.value: tokens for reason, tokens in self.misses.items()},
        }
        if self.prefill_seconds is not None:
            told["saved_seconds"] = round(self.prefill_seconds - self.loading_seconds, 4)
        if self.hold:
            told["held"] = self.hold.for_client()
        return told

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
    TIER_FAULT = "tier_fault"
    REQUEST_LIMIT = "request_limit"
    LAST_CHUNK = "last_chunk"


class Stretch(NamedTuple):
    """A reason that holds for the tokens below `end` that no earlier reason has explained."""

    reason: Reason
    end: int


@dataclass(slots=True)
class Outcome:
    """Its tokens add up to the prompt's. The last two fields are the evidence from before."""

    device: int = 0
    hits: dict[str, int] = field(default_factory=dict)
    """By tier."""
    misses: dict[Reason, int] = field(default_factory=dict)
    reads: list[tuple[str, range]] = field(default_factory=list)
    """Tokens that were ordered from a tier for this request."""
    setbacks: list[Stretch] = field(default_factory=list)
    """Tokens that were, or may have been, there for it."""

    def credit_device(self, computed: int) -> None:
        """What a request starts with beyond our hits is no miss. Another connector loaded it."""
        surplus = computed - self.device - sum(self.hits.values())
        while surplus > 0 and self.misses:
            reason, tokens = next(iter(self.misses.items()))
            taken = min(tokens, surplus)
            self.misses[reason], self.device, surplus = (
                tokens - taken,
                self.device + taken,
                surplus - taken,
            )
            if taken == tokens:
                del self.misses[reason]

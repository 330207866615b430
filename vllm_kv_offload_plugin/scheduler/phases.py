"""The phases of a request's life, and which may follow which."""

from enum import IntEnum, auto


class Phase(IntEnum):
    QUEUED = auto()
    PROBING = auto()
    """Its lookup is deferred until the tiers have said what they hold, and that fits in RAM."""
    READING = auto()
    """Its lookup is deferred for KV that is on its way: to RAM, or for another to the device."""
    HELD = auto()
    """Its lookup is deferred by admission."""
    LOADING = auto()
    """It has device blocks, which any connector may be filling. No step has run on them yet."""
    RUNNING = auto()
    PREEMPTED = auto()
    """It has lost its blocks, to another request or through a failed load, and waits again."""
    FINISHED = auto()


WITH_BLOCKS = frozenset({Phase.LOADING, Phase.RUNNING})
_AFTER_A_LOOKUP = {Phase.PROBING, Phase.READING, Phase.LOADING, Phase.FINISHED}

NEXT_PHASES: dict[Phase, set[Phase]] = {
    Phase.QUEUED: _AFTER_A_LOOKUP | {Phase.HELD},
    Phase.HELD: _AFTER_A_LOOKUP | {Phase.QUEUED},
    Phase.PROBING: _AFTER_A_LOOKUP | {Phase.QUEUED},
    Phase.READING: _AFTER_A_LOOKUP | {Phase.QUEUED},
    Phase.LOADING: {Phase.RUNNING, Phase.PREEMPTED, Phase.FINISHED},
    # A streaming session starts to run anew with each input.
    Phase.RUNNING: {Phase.RUNNING, Phase.PREEMPTED, Phase.FINISHED},
    Phase.PREEMPTED: _AFTER_A_LOOKUP,
    Phase.FINISHED: set(),
}

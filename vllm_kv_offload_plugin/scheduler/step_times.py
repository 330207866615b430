"""Measures how fast the engine computes prompts."""

from collections import deque

from ..cache.costs import Rate
from ..vllm.protocols import Step

# A step with fewer prompt tokens than this says little about the rate of prefill.
_SMALLEST_PREFILL = 32


class StepTimes:
    def __init__(self) -> None:
        self.prefill_rate = Rate(memory=0.9)
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)
        self._last_end = 0.0

    def planned(self, step: Step, now: float) -> None:
        total = step.total_num_scheduled_tokens
        drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        is_prefill = total - len(step.num_scheduled_tokens) - drafts >= _SMALLEST_PREFILL
        self._steps.append((now, total * is_prefill))

    def ended(self, now: float) -> None:
        if self._steps:
            planned_at, tokens = self._steps.popleft()
            if tokens:  # Steps overlap with async scheduling and PP.
                self.prefill_rate.add(tokens, now - max(planned_at, self._last_end), now)
            self._last_end = now

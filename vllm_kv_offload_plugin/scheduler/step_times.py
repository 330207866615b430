"""Measures how fast the engine computes prompts, and how much slower it is deep inside one."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from ..cache.forecast.costs import Rate
from ..vllm.protocols import Step
from .requests import Tracked

# A step with fewer prompt tokens than this says little about the rate of prefill.
_SMALLEST_PREFILL = 32
_STEPS_FITTED, _REFIT_STEPS = 512, 64
_MOST_SLOWDOWN = 16


class StepTimes:
    def __init__(self) -> None:
        self.prefill_rate = Rate(memory=0.9)
        self.depth_cost = 0.0
        """What each earlier token adds to the cost of a token, as a share of the first token's."""
        self._steps: deque[tuple[float, int, float | None]] = deque(maxlen=64)
        self._last_end = 0.0
        self._samples: deque[tuple[float, float, float]] = deque(maxlen=_STEPS_FITTED)
        """Of steps that were mostly one prompt's: its tokens, their mean depth, and the seconds."""
        self._unfitted = 0
        self._first_token_s: float | None = None

    def planned(self, step: Step, requests: Mapping[str, Tracked], now: float) -> None:
        scheduled, total, depth = step.num_scheduled_tokens, step.total_num_scheduled_tokens, None
        prefill = total - len(scheduled)
        if prefill >= _SMALLEST_PREFILL:
            prefill -= sum(map(len, step.scheduled_spec_decode_tokens.values()))
        if prefill < _SMALLEST_PREFILL:
            total = 0
        elif scheduled[largest := max(scheduled, key=scheduled.__getitem__)] * 4 >= total * 3:
            depth = requests[largest].request.num_computed_tokens + scheduled[largest] / 2
        self._steps.append((now, total, depth))

    def ended(self, now: float) -> None:
        if not self._steps:
            return
        planned_at, tokens, depth = self._steps.popleft()
        seconds = now - max(
            planned_at, self._last_end
        )  # Steps overlap with async scheduling and PP.
        self._last_end = now
        if tokens:
            self.prefill_rate.add(tokens, seconds, now)
        if depth is not None and seconds > 0:
            self._samples.append((tokens, depth, seconds))
            self._unfitted, self._first_token_s = self._unfitted + 1, None
            if self._unfitted >= _REFIT_STEPS:
                self._unfitted, self.depth_cost = 0, self._fit()

    def seconds_for(self, tokens: float, mean_depth: float) -> float | None:
        """To compute these tokens of a prompt. None until the engine has computed some."""
        if not self._samples:
            return self.prefill_rate.seconds_for(tokens)
        if self._first_token_s is None:
            # A long prompt is computed in full steps. The median leaves out those that compile.
            sizes, depths, seconds = np.array(self._samples).T
            each = seconds / sizes / (1 + self.depth_cost * depths)
            self._first_token_s = float(np.median(each[sizes * 2 >= sizes.max()]))
        return tokens * self._first_token_s * (1 + self.depth_cost * mean_depth)

    def _fit(self) -> float:
        """A step takes a fixed time, a time for each token, and one for each pair of tokens."""
        tokens, depths, seconds = np.array(self._samples).T
        terms = np.stack([np.ones_like(tokens), tokens, tokens * depths], axis=1)
        scales = terms.mean(axis=0)
        _, each_token, each_pair = np.linalg.lstsq(terms / scales, seconds)[0] / scales
        # Where the first tokens seem to be free, noise has hidden their cost.
        floor = seconds.sum() / tokens.sum() / _MOST_SLOWDOWN
        return float(max(each_pair, 0) / max(each_token, floor))

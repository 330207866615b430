"""Learns how much of a prompt's end the next turn leaves out.

A chat template may drop an opened `<think>`, and an agent may move a reminder to its newest
message. A hybrid's resume point within that text is of no use to the next turn.
"""

import numpy as np

from ..prefixes.tree import Run

_REMEMBERED = 256
# Turns that are taken to have kept all of the prompt, so that one that didn't decides nothing.
_PRIOR_TURNS = 8


class Rewrites:
    def __init__(self, chunk_tokens: int) -> None:
        self._size = chunk_tokens
        self._margins = np.zeros(_REMEMBERED, np.int64)
        """For each turn, the fewest tokens before the last prompt's end that were a safe point."""
        self._turns = _PRIOR_TURNS
        self._sorted = self._margins[:_PRIOR_TURNS]

    def observe(self, last: Run, known: int) -> None:
        """A new request shares `known` chunks with earlier ones, the last of them in `last`."""
        if self._continues(last, known):
            margin = max(last.prompt_tokens - (known + 1) * self._size + 1, 0)
            # An end that the history has forgotten may have been kept.
            self._margins[self._turns % _REMEMBERED] = margin * last.goes_on_from(known)
            self._turns += 1
            if margin or self._sorted[-1]:
                self._sorted = np.sort(self._margins[: self._turns])

    def best_point(self, prompt_tokens: int) -> int:
        """The chunk boundary from which the next turn can expect to load the most."""
        if not self._sorted[-1]:
            return prompt_tokens // self._size
        points = (prompt_tokens - self._sorted) // self._size
        served_turns = np.arange(1, len(points) + 1)
        return max(int(points[np.argmax(points * served_turns)]), 0)

    def is_usual(self, last: Run, known: int) -> bool:
        """Whether a request parts from an earlier one only where next turns tend to."""
        return self._continues(last, known) and known >= self.best_point(last.prompt_tokens)

    def _continues(self, last: Run, known: int) -> bool:
        """Whether it has most of one earlier prompt, and not just a prefix that many share."""
        is_shared = known == last.end and last.forks
        return not is_shared and 2 * known * self._size > last.prompt_tokens > 0

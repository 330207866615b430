"""Notices a change of traffic: requests keep coming, but nothing from before it comes back."""

# A silence must be this many times the usual one, both in requests and in seconds. A flood of new
# prompts lengthens only the first, and a quiet night only the second.
_TIMES_THE_USUAL = 16
_FEWEST_SILENCES, _SILENCES_REMEMBERED = 32, 256


class Silence:
    def __init__(self) -> None:
        self._since, self._requests = 0.0, 0
        self._ended = 0
        self._usual_requests = self._usual_seconds = 0.0

    def is_too_long(self, now: float, last_used: float | None) -> bool:
        """For each request, with the last use of what it goes on from. True once for a change."""
        self._requests += 1
        seconds = now - self._since
        if last_used is not None and (last_used < self._since or not self._ended):
            weight = 1 / min(self._ended or 1, _SILENCES_REMEMBERED)
            self._usual_requests += (self._requests - self._usual_requests) * weight
            self._usual_seconds += (seconds - self._usual_seconds) * weight
            self._since, self._requests, self._ended = now, 0, self._ended + 1
            return False
        is_too_long = (
            self._ended > _FEWEST_SILENCES
            and self._requests > _TIMES_THE_USUAL * self._usual_requests
            and seconds > _TIMES_THE_USUAL * self._usual_seconds
        )
        if is_too_long:
            self._ended = 0
        return is_too_long

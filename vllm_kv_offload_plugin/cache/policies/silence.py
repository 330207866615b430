"""Notices a change of traffic: nothing older comes back, and what is new does at another age."""

from math import log

# A silence must be this many times the usual one, both in requests and in seconds. A flood of new
# prompts lengthens only the first, and a quiet night only the second.
_TIMES_THE_USUAL = 16
_FEWEST_SILENCES, _SILENCES_REMEMBERED = 32, 256
# A wave of new conversations that return within twice or half the usual age is no change.
_OTHER_AGE = log(2)


class Silence:
    def __init__(self) -> None:
        self._since, self._requests = 0.0, 0
        self._returns, self._log_ages = 0, 0.0
        """Of what has come and returned within this silence."""
        self._ended = 0
        self._usual_requests = self._usual_seconds = self._usual_log_age = 0.0

    def is_too_long(self, now: float, last_used: float | None) -> bool:
        """For each request, with the last use of what it goes on from. True once for a change."""
        self._requests += 1
        seconds = now - self._since
        if last_used is not None:
            log_age = log(max(now - last_used, 0.001))
            if last_used < self._since or not self._ended:
                weight = 1 / min(self._ended or 1, _SILENCES_REMEMBERED)
                self._usual_requests += (self._requests - self._usual_requests) * weight
                self._usual_seconds += (seconds - self._usual_seconds) * weight
                self._usual_log_age += (log_age - self._usual_log_age) * weight
                self._begin(now, self._ended + 1)
                return False
            self._returns, self._log_ages = self._returns + 1, self._log_ages + log_age
        if not (
            self._ended > _FEWEST_SILENCES
            and self._requests > _TIMES_THE_USUAL * self._usual_requests
            and seconds > _TIMES_THE_USUAL * self._usual_seconds
            and self._returns
        ):
            return False
        has_changed = abs(self._log_ages / self._returns - self._usual_log_age) > _OTHER_AGE
        self._begin(now, 0 if has_changed else self._ended)
        return has_changed

    def _begin(self, now: float, ended: int) -> None:
        self._since, self._ended = now, ended
        self._requests, self._returns, self._log_ages = 0, 0, 0.0

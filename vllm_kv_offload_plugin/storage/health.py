"""Takes a failing tier out of use, and tries it again with back-off."""

from collections.abc import Sequence

from ..logs import logger

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0


def describe(error: BaseException, secrets: Sequence[str]) -> str:
    text = f"{type(error).__name__}: {error}"
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    return text


class Health:
    """Of one tier's reads, or of its writes: a full disk can still be read."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._delay_s = 0.0
        self._retry_at = 0.0

    @property
    def is_up(self) -> bool:
        return not self._delay_s

    def allows(self, now: float) -> bool:
        """While the tier is down, one job gets through after each delay."""
        if self.is_up:
            return True
        if now < self._retry_at:
            return False
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)
        self._retry_at = now + self._delay_s
        return True

    def failed(self, now: float, cause: str) -> None:
        if self.is_up:
            self._delay_s = _FIRST_DELAY_S
            self._retry_at = now + self._delay_s
            logger.warning("%s are paused, and will be tried again: %s", self._name, cause)

    def succeeded(self) -> None:
        if not self.is_up:
            self._delay_s = 0.0
            logger.info("%s work again.", self._name)

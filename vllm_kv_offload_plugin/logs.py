"""The plugin's logger, and a limit for messages that a client or a fault can repeat."""

import logging
import time

# A child of vLLM's logger, so that it follows the operator's logging set-up.
logger = logging.getLogger("vllm.kv_offload_plugin")


class ThrottledWarning:
    """Logs at most one warning in each interval, and says how many it held back."""

    def __init__(self, interval_s: float = 60.0) -> None:
        self._interval_s = interval_s
        self._quiet_until = float("-inf")
        self._held_back = 0

    def __call__(self, message: str, *args: object) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._held_back += 1
            return
        if self._held_back:
            message += f" ({self._held_back} similar warnings were not logged.)"
        logger.warning(message, *args)
        self._quiet_until = now + self._interval_s
        self._held_back = 0

"""Gives a trace's requests the hints that their clients could have sent."""

import math
import random
from collections.abc import Sequence
from typing import Any

from vllm_kv_offload_plugin.planner.trace import Request

# A request continues a conversation if it contains this share of the earlier one.
_CONTINUED_SHARE = 0.75


def hints_for(requests: Sequence[Request], wrong: float) -> list[dict[str, Any]]:
    """A right hint is off by up to a quarter. A wrong one is that of some other request."""
    rng = random.Random(0)
    right = [pause * rng.uniform(0.75, 1.25) for pause in _pauses(requests)]
    said = [rng.choice(right) if rng.random() < wrong else pause for pause in right]
    return [{"returns_in_s": pause} if pause < math.inf else {"finished": True} for pause in said]


def _pauses(requests: Sequence[Request]) -> list[float]:
    """The seconds until each one is continued, or infinity."""
    pauses = [math.inf] * len(requests)
    awaited: dict[int, int] = {}
    for number, request in enumerate(requests):
        for block in awaited.keys() & request.blocks:
            earlier = awaited.pop(block)
            pauses[earlier] = max(request.seconds - requests[earlier].seconds, 1)
        if request.blocks:
            awaited[request.blocks[int((len(request.blocks) - 1) * _CONTINUED_SHARE)]] = number
    return pauses

"""What managers and policies know about a request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Purpose(Enum):
    """Which traffic a call to a manager is about."""

    DEVICE = "between the device and RAM"
    SPILL = "from the device to RAM, after the request has finished"
    TAIL = "from the device to RAM, for a prompt's end inside a chunk"
    TIER_READ = "from a storage tier, while the request waits to run"
    TIER_WRITE = "to a storage tier, maybe after the request has finished"


@dataclass(frozen=True, eq=False, slots=True)
class ReqContext:
    """Made once for each request. Compared by identity, because request ids get reused."""

    req_id: str
    kv_transfer_params: Mapping[str, Any] = field(default_factory=dict)
    """Client input: any value may be nonsense. After the request's end, only numbers and short
    strings are left."""
    prompt_tokens: int = 0
    tenant: str | None = None
    priority: int = 0
    """Within the operator's range. Higher stays longer."""
    kv_hints: Any = None
    """vLLM's envelope, if the request has one."""
    arrived_at: float = math.inf
    """On the cache's clock. It may wait for long before a policy sees it."""
    author: bytes = b""
    """Short hashes of its tenant and its `cache_salt`, by which its KV can be erased."""
    is_pinned: bool = False
    """Whether the operator has sent it, to have its prompt kept."""

"""What managers and policies know about a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False, slots=True)
class ReqContext:
    """Made once for each request. Compared by identity, because request ids get reused."""

    req_id: str
    kv_transfer_params: Mapping[str, Any] = field(default_factory=dict)
    """Client input: any value may be nonsense."""
    prompt_tokens: int = 0
    tenant: str | None = None
    priority: int = 0
    """Within the operator's range. Higher stays longer."""
    kv_hints: Any = None
    """vLLM's envelope, if the request has one."""

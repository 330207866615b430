"""What the scheduler half keeps for a request, from its arrival to its end."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..logs import ThrottledWarning

UNLIMITED = 1 << 62

_warn = ThrottledWarning()


@dataclass(eq=False, slots=True)
class Tracked:
    request: Any
    context: ReqContext
    max_load_tokens: int
    max_offload_tokens: int
    keys: Keys = field(default_factory=Keys)

    device_tokens: int = 0
    """The device's own hit, at the latest lookup."""
    deferred_since: float | None = None
    awaited_load: tuple[int, ReqContext] | None = None
    """The device's hit when it began to wait for another request's load, and that request."""
    loading_key: bytes | None = None
    """The first chunk of its own load, until the device's cache has it."""
    had_its_turn: bool = False
    """Whether its last lookup was answered, while blocks were in quarantine."""
    starved: tuple[int, float] | None = None
    """Its length and the time when an otherwise idle device first had no room for it."""

    admitted: bool = False
    """Whether it has device blocks."""
    has_run: bool = False
    """Whether a step has been scheduled on those blocks."""
    stored_chunks: int = 0
    store_limit_chunks: int = 0
    prompt_point: int = 0
    """Where the same prompt would resume, in chunks."""
    resume_points: list[int] = field(default_factory=list)
    """Those still to be stored, in chunks and in order."""
    chosen_points: tuple[int, ...] = ()

    backed_up_chunks: int = 0
    """How far it has been queued for the tiers."""
    backed_up_at_ns: int = 0

    @classmethod
    def of(cls, request: Any) -> "Tracked":
        params = request.kv_transfer_params
        if not isinstance(params, Mapping):
            if params is not None:
                _warn("Ignoring kv_transfer_params %s: it must be an object.", reprlib.repr(params))
            params = {}
        return cls(
            request,
            ReqContext(request.request_id, params),
            _token_limit(params, "max_load_tokens"),
            _token_limit(params, "max_offload_tokens"),
        )

    def current_keys(self, hashes_per_chunk: int) -> Keys:
        """Its keys, brought up to date with the hashes that vLLM has by now."""
        hashes = self.request.block_hashes
        first = (self.keys.count + 1) * hashes_per_chunk - 1
        if first < len(hashes):
            self.keys.extend(hashes[first::hashes_per_chunk])
        return self.keys


def _token_limit(params: Mapping[str, Any], name: str) -> int:
    value = params.get(name)
    if type(value) is int and value >= 0:
        return min(value, UNLIMITED)
    if value is not None:
        _warn(
            "Ignoring %s=%s in kv_transfer_params: it must be a whole number of tokens, 0 or more.",
            name,
            reprlib.repr(value),
        )
    return UNLIMITED

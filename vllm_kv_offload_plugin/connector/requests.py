"""What the scheduler half keeps for a request, from its arrival to its end."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..logs import ThrottledWarning
from .outcomes import Outcome

UNLIMITED = 1 << 62
_LONGEST_NAME = 256
_MOST_MATCHERS = 16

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
    expected_tokens: int = 0
    """Where it could have resumed then, had it waited for all that was on its way to RAM."""
    deferred_since: float | None = None
    awaited_load: tuple[int, ReqContext] | None = None
    """The device's hit when it began to wait for another request's load, and that request."""
    loading_key: bytes | None = None
    """The first chunk of its own load, until the device's cache has it."""
    offered_since: float | None = None
    """When an idle device was first offered its load."""
    had_its_turn: bool = False
    """Whether its last lookup was answered, while blocks were in quarantine."""
    starved: tuple[int, float] | None = None
    """Its progress and the time when an otherwise idle device first had no room for it."""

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

    outcome: Outcome = field(default_factory=Outcome)
    is_counted: bool = False
    """Whether its outcome is final, which it is at its first step."""
    admitted_at: float | None = None
    """When it first got device blocks."""

    @classmethod
    def of(cls, request: Any, priority_range: tuple[int, int]) -> "Tracked":
        params = request.kv_transfer_params
        if not isinstance(params, Mapping):
            if params is not None:
                _warn("Ignoring kv_transfer_params %s: it must be an object.", reprlib.repr(params))
            params = {}
        priority = _param(params, "priority", 0, "a whole number", lambda value: type(value) is int)
        return cls(
            request,
            ReqContext(
                request.request_id,
                params,
                request.num_prompt_tokens,
                _param(params, "tenant", None, "a short string", _is_name),
                min(max(priority, priority_range[0]), priority_range[1]),
                request.kv_hints,
            ),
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


def _param(
    params: Mapping[str, Any],
    name: str,
    default: Any,
    expected: str,
    is_valid: Callable[[Any], bool],
) -> Any:
    value = params.get(name)
    if value is None:
        return default
    if is_valid(value):
        return value
    _warn(
        "Ignoring %s=%s in kv_transfer_params: it must be %s.", name, reprlib.repr(value), expected
    )
    return default


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_NAME


def _token_limit(params: Mapping[str, Any], name: str) -> int:
    expected = "a whole number of tokens, 0 or more"
    limit: int = _param(params, name, UNLIMITED, expected, lambda n: type(n) is int and n >= 0)
    return min(limit, UNLIMITED)


def may_load_from(params: Mapping[str, Any], locality: str | None) -> bool:
    """Whether `kv_load_tiers` lets a request read a storage tier. RAM is always allowed."""

    def is_matcher(item: Any) -> bool:
        return isinstance(item, dict) and all(
            item.get(field) is None or str(item[field]).upper() in values
            for field, values in (("medium", ("CPU", "STORAGE")), ("locality", ("LOCAL", "REMOTE")))
        )

    def is_valid(items: Any) -> bool:
        return (
            isinstance(items, list) and len(items) <= _MOST_MATCHERS and all(map(is_matcher, items))
        )

    expected = 'a list such as [{"medium": "STORAGE", "locality": "LOCAL"}]'
    return any(
        (item.get("medium") or "STORAGE").upper() == "STORAGE"
        and (locality is None or (item.get("locality") or locality).upper() == locality)
        for item in _param(params, "kv_load_tiers", [{}], expected, is_valid)
    )

"""What a client says of its request's future, in vLLM's `kv_hints` or in `kv_transfer_params`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..cache.context import ReqContext
from ..logs import ThrottledWarning
from . import params

_DEFAULT_TTL_S = 300.0
_LONGEST_TTL_S = 3600.0
_LONGEST_LEASE_ID = 256
_LATEST_RETURN_S = 86_400.0
_MOST_ACTIONS = 64
_ACTIONS = ("cpu.retain", "cpu.release", "cpu.invalidate", "cpu.returns", "cpu.finished")

_warn = ThrottledWarning()


class Hints(NamedTuple):
    retains: dict[str, float]
    """For each lease id, the seconds for which to keep the request."""
    releases: list[str]
    returns_in_s: float | None
    """From the request's end. Infinity for a conversation that is finished."""
    invalidations: Sequence[str] = ()
    stores_nothing: bool = False


_NO_HINTS = Hints({}, [], None)


def hints_of(context: ReqContext, session_id: str | None = None) -> Hints:
    """Of two that contradict each other, the later one holds."""
    if context.kv_hints is None and not context.kv_transfer_params:
        return _NO_HINTS
    retains: dict[str, float] = {}
    releases, returns_in_s = list[str](), _from_params(context)
    invalidations, stores_nothing = list[str](), False
    for name, payload in _actions(context.kv_hints):
        lease_id, ttl_s = payload.get("lease_id"), payload.get("ttl_s")
        if lease_id is None and name != "cpu.invalidate":
            lease_id = session_id
        if name == "cpu.invalidate" and "scope" in payload:
            if payload["scope"] == "request" and "lease_id" not in payload:
                stores_nothing = True
            else:
                _warn('Ignoring a cpu.invalidate hint: give a lease_id, or the scope "request".')
        elif name == "cpu.finished":
            returns_in_s = math.inf
        elif name == "cpu.returns":
            if _is_duration(payload.get("in_s")):
                returns_in_s = min(payload["in_s"], _LATEST_RETURN_S)
            else:
                _warn("Ignoring a cpu.returns hint: its in_s must be a positive number.")
        elif not (_is_lease_id(lease_id) and (ttl_s is None or _is_duration(ttl_s))):
            _warn("Ignoring a KV hint: it needs a short lease_id, and a positive ttl_s.")
        elif name == "cpu.retain":
            retains[lease_id] = min(ttl_s or _DEFAULT_TTL_S, _LONGEST_TTL_S)
        else:
            retains.pop(lease_id, None)
            (releases if name == "cpu.release" else invalidations).append(lease_id)
    return Hints(retains, releases, returns_in_s, invalidations, stores_nothing)


def _from_params(context: ReqContext) -> float | None:
    """vLLM's OpenAI server has no field for `kv_hints`."""
    given = context.kv_transfer_params
    if params.flag(context, "finished"):
        return math.inf
    seconds = params.checked(given, "returns_in_s", None, "a positive number", _is_duration)
    return seconds and float(min(seconds, _LATEST_RETURN_S))


def _actions(envelope: Any) -> list[tuple[str, Any]]:
    if envelope is None or envelope.protocol_version != "0.1":
        return []
    ours = [a for a in envelope.actions[:_MOST_ACTIONS] if a.action_type in _ACTIONS]
    known = [(a.action_type, a.payload) for a in ours if a.action_version.split(".")[0] == "1"]
    if len(known) < len(ours):
        _warn("Ignoring a KV hint: it needs version 1.")
    return known


def _is_lease_id(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_LEASE_ID


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf

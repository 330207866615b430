"""vLLM's `kv_hints`: `cpu.retain` and `cpu.release`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...cache.context import ReqContext
from ...cache.ram import Ram
from ...logs import ThrottledWarning
from .requests import Tracked

_DEFAULT_TTL_S = 300.0
_LONGEST_TTL_S = 3600.0
_LONGEST_LEASE_ID = 256
_MOST_ACTIONS = 64

_warn = ThrottledWarning()


class _Action(NamedTuple):
    lease_id: str
    ttl_s: float | None
    """None for a release."""


def _actions(envelope: Any) -> Iterator[_Action]:
    if envelope is None or envelope.protocol_version != "0.1":
        return
    for action in envelope.actions[:_MOST_ACTIONS]:
        if action.action_type not in ("cpu.retain", "cpu.release"):
            continue
        lease_id, ttl_s = action.payload.get("lease_id"), action.payload.get("ttl_s")
        ttl_s = _DEFAULT_TTL_S if ttl_s is None else ttl_s
        if (
            action.action_version.split(".")[0] != "1"
            or not (isinstance(lease_id, str) and 0 < len(lease_id) <= _LONGEST_LEASE_ID)
            or not (type(ttl_s) in (int, float) and 0 < ttl_s < math.inf)
        ):
            _warn("Ignoring a KV hint: it needs version 1, a short lease_id, and a positive ttl_s.")
        else:
            is_retain = action.action_type == "cpu.retain"
            yield _Action(lease_id, min(ttl_s, _LONGEST_TTL_S) if is_retain else None)


def apply_releases(ram: Ram, context: ReqContext) -> None:
    """When the request arrives. A tenant can name only its own leases."""
    for lease_id, ttl_s in _actions(context.kv_hints):
        if ttl_s is None:
            ram.end_retention((context.tenant, lease_id))


def apply_retains(ram: Ram, tracked: Tracked, stored_chunks: int) -> None:
    """When the request ends, so that its answer is retained too."""
    if tracked.context.kv_hints is None or not stored_chunks:
        return
    for lease_id, ttl_s in dict(_actions(tracked.context.kv_hints)).items():
        name = (tracked.context.tenant, lease_id)
        if ttl_s and not ram.retain(name, tracked.current_keys(), stored_chunks, ttl_s):
            _warn("A cpu.retain hint was not granted: max_retained_share of RAM is retained.")

"""A request's `kv_transfer_params`. They are client input: a bad one is ignored, with a warning."""

import reprlib
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, cast
from weakref import WeakKeyDictionary

from ..cache.authors import author_of
from ..cache.context import ReqContext
from ..logs import ThrottledWarning
from ..observe.breakdown import Breakdown
from ..vllm.protocols import Request
from .tenants import tenant_of

UNLIMITED = 1 << 62
_LONGEST_NAME = 256
_MOST_MATCHERS = 16
_MOST_KEPT = 64

_warn = ThrottledWarning()
# MultiConnector raises if two of its connectors answer with the same key.
_answered: WeakKeyDictionary[Request, set[str]] = WeakKeyDictionary()


def context_of(
    request: Request, priority_range: tuple[int, int], tenants: dict[str, str] | None, now: float
) -> ReqContext:
    params = request.kv_transfer_params
    if params is None:
        params = {}
    elif not isinstance(params, Mapping):
        _warn("Ignoring kv_transfer_params %s: it must be an object.", reprlib.repr(params))
        params = {}
    priority = checked(params, "priority", 0, "a whole number", lambda value: type(value) is int)
    if tenants is None:
        tenant = checked(params, "tenant", None, "a short string", _is_name)
    else:
        tenant = tenant_of(request.cache_salt, tenants)
    return ReqContext(
        request.request_id,
        dict(params),
        request.num_prompt_tokens,
        tenant,
        min(max(priority, priority_range[0]), priority_range[1]),
        request.kv_hints,
        now,
        author_of(tenant, request.cache_salt),
    )


def keep_only_small(context: ReqContext) -> None:
    """A spill or a hint may keep a finished request's context for as long as its client likes."""
    if params := cast(dict[str, Any], context.kv_transfer_params):
        small = [
            (name, value)
            for name, value in islice(params.items(), _MOST_KEPT)
            if _is_name(name) and (type(value) in (bool, int, float) or _is_name(value))
        ]
        params.clear()
        params.update(small)


def unanswered(request: Request, reply: dict[str, Any]) -> dict[str, Any]:
    """The keys of a response's `kv_transfer_params` that no other connector of ours has set."""
    keys = _answered.setdefault(request, set())
    reply = {key: value for key, value in reply.items() if key not in keys}
    keys.update(reply)
    return reply


def explain(context: ReqContext, breakdown: Breakdown, is_allowed: bool) -> dict[str, Any]:
    if context.kv_transfer_params.get("explain") is not True:
        return {}
    if not is_allowed:
        _warn("Ignoring explain in kv_transfer_params, since allow_explain is not set.")
        return {}
    return {"explain": breakdown.for_client()} if breakdown.is_final else {}


def checked(
    params: Mapping[str, Any],
    name: str,
    default: Any,
    expected: str,
    is_valid: Callable[[Any], bool],
) -> Any:
    """The parameter, or `default` if it is absent or not what is `expected`."""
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


def flag(context: ReqContext, name: str) -> bool:
    params = context.kv_transfer_params
    return bool(checked(params, name, False, "true or false", lambda value: type(value) is bool))


def token_limit(context: ReqContext, name: str) -> int:
    params, expected = context.kv_transfer_params, "a whole number of tokens, 0 or more"
    limit: int = checked(params, name, UNLIMITED, expected, lambda n: type(n) is int and n >= 0)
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
        for item in checked(params, "kv_load_tiers", [{}], expected, is_valid)
    )

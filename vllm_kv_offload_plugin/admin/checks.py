"""Finds what would stop the start, before a model is loaded."""

import difflib
import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, entry_points, version
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np

from .. import preflight
from ..cache.budget import chosen_chunk_tokens, plan_pools
from ..cache.sizes import KVSizes
from ..config import ConfigError, Settings
from ..errors import UsageError
from ..logs import logger
from ..planner.ask_vllm import Vllm
from ..planner.models import load_config
from ..sizes import format_size
from ..storage import ignored_settings, label
from ..storage.format import record
from ..storage.tier import Record
from ..worker.host_memory import memory_limit
from .config_file import connectors_in
from .launch import Launch
from .targets import Target

_PACKAGE = "vllm_kv_offload_plugin"
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_OUTER_KEYS = (
    "kv_connector",
    "kv_connector_module_path",
    "kv_connector_extra_config",
    "kv_role",
    "kv_load_failure_policy",
)
# The engine, its weights on their way to the device, and the page cache need the rest.
_COMFORTABLE_SHARE = 0.8
_TRIAL_BYTES = 4096
_MOST_WARNINGS = 1000


class Finding(NamedTuple):
    check: str
    status: str
    detail: str


def check(launch: Launch, vllm: Vllm) -> tuple[list[Finding], str]:
    """Also returns the flag for `vllm serve`, with its secrets masked."""
    secrets: list[str] = []
    config = launch.config
    connectors = connectors_in(config)
    namesakes = [c for c in connectors if c.get("kv_connector") == "OffloadingConnector"]
    ours = [c for c in connectors if c.get("kv_connector") == "KVOffloadConnector"]
    # vLLM's own may run beside ours. If it is alone, it was probably meant to be ours.
    ours = ours + [c for c in namesakes if "kv_connector_module_path" in c] or namesakes
    if not ours and config.get("kv_connector_module_path") == _PACKAGE:
        raise UsageError(
            "The config names no connector, so it works only with --kv-offloading-size. Give that "
            'flag here too, or set "kv_connector": "KVOffloadConnector".'
        )
    if not ours:
        raise UsageError(
            'The config does not use this plugin. Set "kv_connector": "KVOffloadConnector".'
        )
    findings = [_try("vLLM", _check_vllm)]
    for connector in ours:
        findings += _check_connector(connector, launch, vllm, secrets)
    if "MultiConnector" in config.values() and config.get("kv_load_failure_policy") != "recompute":
        fix = 'Add "kv_load_failure_policy": "recompute", or a failed load fails its request.'
        findings.append(Finding("MultiConnector", "warning", fix))
    return findings, _flag(config, secrets)


def _try(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except UsageError as error:
        return Finding(name, "failed", str(error))


def _check_vllm() -> str:
    try:
        from ..vllm import compat  # noqa: F401  It checks the version.
    except PackageNotFoundError:
        raise UsageError("It is not installed beside this plugin. Run: pip install vllm") from None
    return f"{version('vllm')} is supported."


def _check_selection(connector: dict[str, Any]) -> str:
    """Whether vLLM would load this plugin."""
    for key in connector.keys() - _OUTER_KEYS:
        if key in Settings.model_fields:
            raise UsageError(f"{key} belongs inside kv_connector_extra_config.")
        if nearest := difflib.get_close_matches(key, _OUTER_KEYS, n=1, cutoff=0.85):
            raise UsageError(f"{key!r} is not a setting. Did you mean {nearest[0]!r}?")
    if connector.get("kv_role") not in _ROLES:
        raise UsageError('vLLM needs a kv_role. Set "kv_role": "kv_producer".')
    if (module := connector.get("kv_connector_module_path")) is not None:
        if module != _PACKAGE:
            raise UsageError(f'Set kv_connector_module_path to "{_PACKAGE}", or remove it.')
        return "kv_connector_module_path selects the plugin."
    if connector["kv_connector"] == "OffloadingConnector":
        raise UsageError(
            "OffloadingConnector selects vLLM's own, and --kv-offloading-size sets that name. "
            f'Name "KVOffloadConnector" without that flag, or add "kv_connector_module_path": '
            f'"{_PACKAGE}".'
        )
    plugins = entry_points(group="vllm.general_plugins")
    name = next((point.name for point in plugins if point.module.startswith(_PACKAGE)), None)
    if name is None:
        raise UsageError("vLLM would not find the plugin. Install it with pip, beside vLLM.")
    if name not in os.environ.get("VLLM_PLUGINS", name).split(","):
        raise UsageError(f"VLLM_PLUGINS leaves the plugin out. Add {name} to it.")
    return "vLLM finds KVOffloadConnector."


def _check_connector(
    connector: dict[str, Any], launch: Launch, vllm: Vllm, secrets: list[str]
) -> Iterator[Finding]:
    yield _try("entry point", partial(_check_selection, connector))
    values = connector.get("kv_connector_extra_config", {})
    try:
        settings, tiers = preflight.read_settings(values)
    except ConfigError as error:
        yield Finding("settings", "failed", str(error))
        return
    yield Finding("settings", "ok", "All are valid.")
    yield from (Finding("settings", "warning", note) for note in ignored_settings(values, tiers))
    pool_bytes = settings.cpu_bytes_to_use * launch.replicas
    yield _check_memory(pool_bytes, sum(tier.host_bytes() for tier in tiers))
    if launch.model:
        yield _check_pool(settings, launch.model, launch, vllm)
    mistakes = dict(preflight.mistakes(settings, tiers))
    yield from (Finding(name, "failed", mistake) for name, mistake in mistakes.items())
    for position, tier in enumerate(tiers):
        secrets += filter(None, tier.secrets)
        target = Target(label(position, tier), tier, tier.settings.writes)
        if (name := f"tier {target.name}") not in mistakes:
            with _warnings() as logged:
                finding = _try(name, partial(_check_tier, target))
            yield finding
            yield from (Finding(name, "warning", warning.getMessage()) for warning in logged)


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """What an engine's log would say."""
    handler = BufferingHandler(_MOST_WARNINGS)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _check_pool(settings: Settings, model: str, launch: Launch, vllm: Vllm) -> Finding:
    try:
        sizes = vllm.sizes_of(load_config(model), launch.arguments)
    except UsageError as error:
        return Finding("pool", "warning", f"Only the start will show whether it fits. {error}")
    return _try("pool", partial(_fit_pool, settings, sizes))


def _fit_pool(settings: Settings, sizes: KVSizes) -> str:
    layout = replace(sizes.layout, chunk_tokens=chosen_chunk_tokens(sizes.layout.groups, settings))
    plan_pools(settings.cpu_bytes_to_use, [sizes.block_bytes], layout)
    return f"It holds chunks of {layout.chunk_tokens} tokens. {sizes.describe()}"


def _check_memory(pool_bytes: int, tier_bytes: int) -> Finding:
    (limit, whose), size = memory_limit(), pool_bytes + tier_bytes
    takers = "The pool and the tiers on tmpfs take" if tier_bytes else "The pool takes"
    detail = f"{takers} {format_size(size)} of the {whose}'s {format_size(limit)}."
    if size > limit:
        settings = "cpu_bytes_to_use or max_bytes" if tier_bytes else "cpu_bytes_to_use"
        return Finding("memory", "failed", f"{detail} Lower {settings}.")
    if size > limit * _COMFORTABLE_SHARE:
        return Finding("memory", "warning", f"{detail} That leaves little for the engine.")
    return Finding("memory", "ok", detail)


def _check_tier(target: Target) -> str:
    key = os.urandom(record.KEY_BYTES)
    with target.for_trial() as trial, trial.opened() as tier:
        started = time.perf_counter()
        if not tier.settings.writes:
            tier.contains([key])
            return "It answers. It is read-only, so nothing was written."
        payload = np.frombuffer(os.urandom(_TRIAL_BYTES), np.uint8)
        if not tier.write([Record(key, record.seal(key, [payload]), time.time_ns())]):
            raise UsageError("It has no room for one small record. Raise its bound.")
        try:
            buffers = record.blank([np.zeros(_TRIAL_BYTES, np.uint8)])
            (size,) = tier.read([Record(key, buffers)])
        finally:
            tier.delete([key])
        if size is None or not record.is_intact(key, buffers, size):
            raise UsageError("A record did not come back as it was written. Check the store.")
        return f"A record went there and back in {1000 * (time.perf_counter() - started):.0f} ms."


def _flag(config: dict[str, Any], secrets: list[str]) -> str:
    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(masked, value))
        for secret in secrets if isinstance(value, str) else ():
            value = value.replace(secret, "***")
        return value

    return f"--kv-transfer-config {shlex.quote(json.dumps(masked(config)))}"

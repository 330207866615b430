"""Reads a configuration from the command line, as people have it at hand."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..errors import UsageError

_LARGEST = 1 << 20
_FORMS = (
    "Give the JSON of --kv-transfer-config or of its kv_connector_extra_config, or a file of it."
)


def is_inline(text: str) -> bool:
    return text.lstrip().startswith("{")


def read_config(source: str) -> dict[str, Any]:
    """`source` is JSON, a file or `-`. Returns a whole `--kv-transfer-config`."""
    return parse_config(source, source if is_inline(source) else read_source(source))


def parse_config(source: str, content: str | bytes) -> dict[str, Any]:
    where = "The config" if is_inline(source) else source
    try:
        config = json.loads(content, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        hint = " Use straight double quotes." if re.search("['“”]", error.doc) else ""
        raise UsageError(
            f"{where} is not JSON: {error.msg.lower()}, at line {error.lineno}, column "
            f"{error.colno}.{hint} {_FORMS}"
        ) from None
    except (UnicodeDecodeError, RecursionError):
        raise UsageError(f"{where} is not JSON in UTF-8 or UTF-16. {_FORMS}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{where} is not a JSON object. {_FORMS}")
    if any(key.startswith("kv_") for key in config):
        return config
    return {
        "kv_connector": "KVOffloadConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": config,
    }


def read_source(source: str) -> bytes:
    try:
        path = Path(os.path.expanduser(source))  # noqa: PTH111  It leaves an unknown ~user alone.
        with sys.stdin.buffer if source == "-" else path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        # It may be a URL with a password, or JSON that has lost its first brace.
        name = source if re.fullmatch(r"[^@{}\"]{1,200}", source) else "The config"
        raise UsageError(f"{name} can't be read: {error.strerror}. {_FORMS}") from None
    if len(data) > _LARGEST:
        raise UsageError(f"{source} is larger than 1 MiB, so it is no config. {_FORMS}")
    return data


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The config has {key!r} twice, and vLLM would drop one. Keep one.")
        found[key] = value
    return found


def connectors_in(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config itself, or those inside a MultiConnector."""
    extra = config.get("kv_connector_extra_config", {})
    if not isinstance(extra, dict):
        raise UsageError("kv_connector_extra_config must be a JSON object.")
    if config.get("kv_connector") != "MultiConnector":
        return [config]
    children = extra.get("connectors")
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise UsageError('A MultiConnector needs "connectors", a list of configs.')
    return [found for child in children for found in connectors_in(child)]

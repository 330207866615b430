"""`kv-offload erase`: removes all that a tenant or a `cache_salt` has stored."""

import argparse
import json
from functools import partial
from typing import Any

from ..admin import targets
from ..admin.engines import Engines
from ..admin.erase import erased_from, find
from ..admin.inventory import Inventory, total_bytes
from ..admin.warm import read_text
from ..cache.authors import author_of
from ..errors import UsageError
from ..sizes import format_size
from . import tiers
from .console import Columns, note, table

EXAMPLES = """
  kv-offload erase --tenant acme --tier /mnt/kv --server 10.0.0.7:8000 --server 10.0.0.8:8000
  kv-offload erase --salt - --tier kv-transfer-config.json --no-servers < salt.txt
"""
_COLUMNS: Columns = {
    "place": ("Erased from", str),
    "device_blocks": ("Device blocks", "{:,}".format),
    "ram_tokens": ("Tokens in RAM", "{:,}".format),
    "pins": ("Pins", "{:,}".format),
    "deleted_records": ("Records", "{:,}".format),
    "deleted_bytes": ("Size", format_size),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group(required=True).add_argument
    whose("--tenant", help="as in a request's `tenant`, or in the variable of tenant_salts_env")
    whose("--salt", help="a request's whole cache_salt, or - to read it from standard input")
    parser.add_argument("--tier", action="append", default=[], help=targets.HELP)
    running = parser.add_mutually_exclusive_group(required=True).add_argument
    running("--server", action="append", default=[], help="each running vllm serve, by itself")
    running("--no-servers", action="store_true", help="no engine is running")
    parser.add_argument(
        "--older-too",
        action="store_true",
        help="also delete all that earlier releases may have stored, for anybody",
    )


def run(options: argparse.Namespace) -> None:
    salt = read_text("-").strip("\r\n") if options.salt == "-" else options.salt
    if not (name := author_of(options.tenant, salt)):
        raise UsageError("The tenant or the salt is empty.")
    places = [t for text in options.tier for t in targets.tiers_of(text, access_mode="read")]
    servers = [Engines(address) for address in options.server]
    if not places and (not servers or any(server.tiers for server in servers)):
        raise UsageError("Name the tiers with --tier, such as the JSON of --kv-transfer-config.")
    rows, failures = [], []
    with erased_from(servers, name) as removed:
        for place in places:
            try:
                rows.append(tiers.inspect(place, partial(_delete, name, options.older_too)))
            except UsageError as error:  # The others are still erased.
                failures.append(str(error))
    rows = [{"place": url, **counts} for url, counts in removed.items()] + rows
    print(json.dumps(rows, indent=2) if options.json else table(_COLUMNS, rows))
    for row in rows:
        if older := row.get("older_records"):
            note(
                f"Tier {row['place']} has {older:,} records that an earlier release may have "
                "stored. They don't say whose they are. Add --older-too to delete them all."
            )
    if failures:
        raise UsageError(f"The erasure is not complete. {' '.join(failures)}")


def _delete(name: bytes, older_too: bool, inventory: Inventory) -> dict[str, Any]:
    found = find(inventory, name)
    victims = found.authored + found.older * older_too
    tiers.delete(inventory, victims)
    return {
        "place": inventory.name,
        "deleted_records": len(victims),
        "deleted_bytes": total_bytes(victims),
        "older_records": 0 if older_too else len(found.older),
    }

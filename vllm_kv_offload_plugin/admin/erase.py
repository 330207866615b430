"""Removes a tenant's or a salt's KV from running engines and from tiers."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..cache.authors import names_of
from ..commands import Erase
from ..errors import UsageError
from ..storage.format.catalog import AUTHOR_IN_KEY
from ..storage.format.labels import label_keys
from ..storage.tier import Listing
from .engines import Engines
from .inventory import Inventory

# It ends by itself after this long, should the command be killed.
_BAR_S = 6 * 3600
_LONGEST_WAIT_S, _POLL_S = 120, 0.2


class Found(NamedTuple):
    authored: list[Listing]
    older: list[Listing]
    """Those that an earlier release may have stored for anybody. Labels come last."""


@contextmanager
def erased_from(servers: Sequence[Engines], name: bytes) -> Iterator[dict[str, Counter[str]]]:
    """Meanwhile none of them reads its records, or writes any. Yields what each has removed."""
    removed = {server.url: Counter[str]() for server in servers}
    with ExitStack() as stack:
        for server in servers:
            _erase(server, Erase(name, _BAR_S), removed[server.url])
            stack.callback(_erase, server, Erase(name, 0), removed[server.url])
        yield removed


def _erase(server: Engines, command: Erase, removed: Counter[str]) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while True:
        for answer in server.ask(command):
            removed.update(answer)
        if not removed.pop("writes_in_flight"):
            return
        if time.monotonic() > deadline:
            raise UsageError(
                f"{server.url} has a write that is stuck, and may land later. Nothing is erased "
                "for certain. Fix the tier or restart that server, and run this again."
            )
        time.sleep(_POLL_S)


def find(inventory: Inventory, name: bytes) -> Found:
    authored, older, labels = (list[Listing]() for _ in range(3))
    ours = inventory.surely_ours().records
    for model, listings in inventory.records.items():
        *old_labels, label = label_keys(model)
        keys = {listing.key for listing in listings}
        is_older = model in ours and (label not in keys or not keys.isdisjoint(old_labels))
        for listing in listings:
            if name in names_of(listing.key[AUTHOR_IN_KEY]):
                authored.append(listing)
            elif is_older:
                (labels if listing.key in (*old_labels, label) else older).append(listing)
    return Found(authored, older + labels)

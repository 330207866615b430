"""`kv-offload status`: says on one screen whether offloading pays off on a running server."""

import argparse
import json
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta

from ..admin.server import Server
from ..admin.status import Status, TierStatus, read_status
from ..errors import UsageError
from ..sizes import format_size
from .console import note

EXAMPLES = """
  kv-offload status
  kv-offload status http://10.0.0.7:8000 --watch
"""
_WATCH_S = 2
_CLEAR = "\x1b[H\x1b[2J"
_TITLE_WIDTH, _WIDTH = 12, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--watch", action="store_true", help=f"refresh every {_WATCH_S} s")


def run(options: argparse.Namespace) -> None:
    server = Server(options.url)
    _show(read_status(server), options)
    while options.watch:
        time.sleep(_WATCH_S)
        try:
            _show(read_status(server), options)
        except UsageError as error:  # It may only be restarting.
            note(str(error))


def _show(status: Status, options: argparse.Namespace) -> None:
    if options.json:
        fields = asdict(status) | {"advice": status.advice}
        print(json.dumps(fields, indent=None if options.watch else 2), flush=True)
        return
    if options.watch:
        print(_CLEAR if sys.stdout.isatty() else "\n", end="")
    for title, text in _lines(status):
        line = f"{title:<{_TITLE_WIDTH - 1}} {text}"
        line = "".join(c if c.isprintable() else "?" for c in line)  # Labels come from the server.
        print(textwrap.fill(line, _WIDTH, subsequent_indent=" " * _TITLE_WIDTH), flush=True)


def _lines(status: Status) -> Iterator[tuple[str, str]]:
    def share(tokens: int) -> str:
        return f"{tokens / max(status.prompt_tokens, 1):.1%}"

    prefill, loading = status.prefill_seconds, status.loading_seconds
    hits, misses = status.hit_tokens, status.missed_tokens
    if prefill or sum(hits.values()) == hits["device"]:
        parts = f"{_duration(prefill)} of prefill, less {_duration(loading)} for loads"
        yield "Time saved", f"{_duration(prefill - loading)} ({parts})"
    else:
        yield "Time saved", "unknown until the engine has computed a prompt"
    places = ", ".join(f"{place} {share(tokens)}" for place, tokens in hits.items())
    yield "Hits", f"{share(sum(hits.values()))} of {status.prompt_tokens:,} prompt tokens: {places}"
    largest = sorted(filter(misses.get, misses), key=misses.__getitem__, reverse=True)[:3]
    yield "Misses", ", ".join(f"{reason} {share(misses[reason])}" for reason in largest) or "none"
    if status.ram_capacity_bytes:  # It is known from the first request on.
        yield "RAM", _use(status.ram_used_bytes, status.ram_capacity_bytes)
    if others := status.hits_by_ram_factor:
        sizes = ", ".join(f"{ratio:.1%} with {factor}x" for factor, ratio in others.items())
        now = share(hits["device"] + hits["RAM"])
        yield "Other RAM", f"the device and RAM hit {now}, and would hit about {sizes}"
    for name, tier in status.tiers.items():
        yield f"Tier {name}", ", ".join(_health(tier))
    if status.held_requests or (any(status.released_requests.values())):
        earlier = sum(status.released_requests.values())
        yield "Held back", f"{status.held_requests:,} requests now, and {earlier:,} earlier"
    yield "To change", f"{status.advice}."


def _health(tier: TierStatus) -> Iterator[str]:
    yield "up" if tier.is_up else "PAUSED"
    if tier.used_bytes is not None and tier.capacity_bytes:
        yield _use(tier.used_bytes, tier.capacity_bytes)
    yield f"{tier.faults:,} faults"
    if tier.dropped_stores:
        yield f"{tier.dropped_stores:,} prompts or answers not stored whole"


def _use(used: int, capacity: int) -> str:
    return f"{format_size(used)} of {format_size(capacity)} in use"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))

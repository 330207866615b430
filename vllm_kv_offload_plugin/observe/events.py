"""KV events for cache-aware routers, in the form that vLLM's own connector publishes.

The unit is one group's chunk. It counts as stored while its last block is.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..cache.groups import Kind, KVLayout
from ..cache.keys import Keys

_UNDESCRIBED: dict[str, Any] = {
    "parent_block_hash": None,
    "block_size": 0,
    "lora_id": None,
    "lora_name": None,
}


class GroupLabel(NamedTuple):
    """A group, as the device's own events name it."""

    vllm_id: int
    kind: str
    window: int | None


class Event(NamedTuple):
    is_stored: bool
    """Or else removed."""
    hashes: list[bytes]
    fields: dict[str, Any]
    """The other fields of vLLM's `BlockStored` or `BlockRemoved`."""


class MediaItem(NamedTuple):
    """An image or the like, and the tokens that stand for it."""

    identifier: str
    start: int
    stop: int


class Origin(NamedTuple):
    """As much of a request as an event needs. It may outlive the request."""

    keys: Keys
    hashes: Sequence[bytes] | None
    """None if they may not stand for the tokens, as in a streaming session."""
    tokens: Sequence[int]
    lora_id: int | None
    lora_name: str | None
    salt: str | None = None
    media: Sequence[MediaItem] = ()

    def extra_keys(self, start: int, stop: int) -> tuple[Any, ...] | None:
        """What a hash over those tokens covers besides them, as the device's own events list it."""
        keys: list[Any] = [self.lora_name] if self.lora_name else []
        first = bisect_right(self.media, start, key=lambda item: item.stop)
        last = bisect_right(self.media, stop - 1, key=lambda item: item.start)
        keys += [(item.identifier, item.start - start) for item in self.media[first:last]]
        keys += [self.salt] if self.salt and not start else []
        return tuple(keys) or None


@dataclass
class Events:
    """The events of the present step, and how this engine's are worded."""

    layout: KVLayout
    labels: Sequence[GroupLabel]
    hash_tokens: int
    lookahead: int
    self_describing: bool
    pending: list[Event] = field(default_factory=list)

    def take(self) -> list[Event]:
        events, self.pending = self.pending, []
        return events


class Announcer:
    """Speaks for RAM, or for one tier."""

    def __init__(self, events: Events, medium: str, locality: str | None = None) -> None:
        self._events = events
        self._place = {"medium": medium, "locality": locality}
        # The cache knows only a chunk's key, but its removal must name the hashes that were told.
        self._told: list[dict[bytes, bytes]] = [{} for _ in events.layout.groups]
        # After an adapter has been retrained, several keys may stand for one hash.
        self._keys_of_hash: Counter[tuple[int, bytes]] = Counter()

    def chunks_ended_by(self, group: int, blocks: range) -> range:
        layout = self._events.layout
        size = layout.chunk_tokens // layout.groups[group].block_tokens
        return range(blocks.start // size, blocks.stop // size)

    def stored_blocks(self, origin: Origin, group: int, blocks: range) -> None:
        self.stored(origin, group, self.chunks_ended_by(group, blocks))

    def stored(self, origin: Origin, group: int, chunks: Iterable[int]) -> None:
        events, label = self._events, self._events.labels[group]
        common: dict[str, Any] = {"group_idx": label.vllm_id, **self._place}
        describes = False
        if events.self_describing:
            common |= {
                "kv_cache_spec_kind": label.kind,
                "kv_cache_spec_sliding_window": label.window,
            }
            # A window's hashes stand for no prefix that could be resumed.
            describes = events.layout.groups[group].kind in (Kind.FULL, Kind.MAMBA)
        for chunk in chunks:
            if describes and origin.hashes is not None:
                hashes, fields = self._describe(origin, origin.hashes, group, chunk)
            else:
                end = (chunk + 1) * events.layout.chunk_tokens // events.hash_tokens
                hashes = [origin.hashes[end - 1] if origin.hashes else origin.keys[chunk]]
                fields = _UNDESCRIBED | {"token_ids": []}
            if hashes != [key := origin.keys[chunk]]:
                self._told[group][key] = b"".join(hashes)
            if hashes[-1] != key:
                self._keys_of_hash[group, hashes[-1]] += 1
                if self._keys_of_hash[group, hashes[-1]] > 1:
                    continue
            events.pending.append(Event(True, hashes, fields | common))

    def _describe(
        self, origin: Origin, all_hashes: Sequence[bytes], group: int, chunk: int
    ) -> tuple[list[bytes], dict[str, Any]]:
        events, lookahead = self._events, self._events.lookahead
        size, is_state = (
            events.layout.groups[group].block_tokens,
            events.layout.groups[group].is_sparse,
        )
        end = (chunk + 1) * events.layout.chunk_tokens
        start = end - (size if is_state else events.layout.chunk_tokens)
        ends = range(start + size, end + 1, size)
        hashes = [all_hashes[tokens // events.hash_tokens - 1] for tokens in ends]
        parent = all_hashes[start // events.hash_tokens - 1] if start else None
        ahead = [list(origin.tokens[tokens : tokens + lookahead]) for tokens in ends]
        extras = [origin.extra_keys(tokens - size, tokens + lookahead) for tokens in ends]
        return hashes, {
            "parent_block_hash": parent,
            "token_ids": [] if is_state else list(origin.tokens[start:end]),
            "lookahead_token_ids": ahead if lookahead else None,
            "extra_keys": extras if any(extras) and not is_state else None,
            "block_size": size,
            "lora_id": origin.lora_id,
            "lora_name": origin.lora_name,
        }

    def removed(self, group: int, keys: Iterable[bytes]) -> None:
        hashes: list[bytes] = []
        for key in keys:
            told = list(Keys.from_packed(self._told[group].pop(key, key), len(key)))
            if others := max(self._keys_of_hash.pop((group, told[-1]), 0) - 1, 0):
                self._keys_of_hash[group, told[-1]] = others
            else:
                hashes += told
        if hashes:
            fields = {"group_idx": self._events.labels[group].vllm_id, **self._place}
            self._events.pending.append(Event(False, hashes, fields))

"""Rewords our KV events so that llm-d's and Dynamo's indexers end up with the true contents.

Both rebuild a block's key from its tokens and its parent, and know only attention KV. One counts
references and the other does not. Both forget every medium when the device's cache is reset.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .events import Event

# After a reset all is announced again, which must not make one step long.
_BLOCKS_IN_A_STEP = 2048
_MEDIA = ("CPU", "STORAGE")

_Name = tuple[str, int, bytes]
"""A medium, vLLM's id of a group, and a block's hash."""


class _Block(NamedTuple):
    parent: bytes | None
    tokens: bytes
    lookahead: tuple[int, ...] | None
    extra_keys: tuple[Any, ...] | None
    kind: str
    lora_id: int | None
    lora_name: str | None


class RouterFeed:
    def __init__(self, groups: Collection[int]) -> None:
        """`groups` are vLLM's ids of those with full attention."""
        self._groups = groups
        self._blocks: dict[_Name, _Block] = {}
        self._references: Counter[_Name] = Counter()
        self._unsent: dict[_Name, None] = {}
        self._gone: dict[_Name, None] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent)

    def reword(self, events: Iterable[Event], was_cleared: bool) -> list[Event]:
        """`events` are self-describing, and follow an `AllBlocksCleared` if `was_cleared`."""
        for event in events:
            if event.fields["group_idx"] in self._groups:
                (self._add if event.is_stored else self._remove)(event)
        if was_cleared:
            self._unsent, self._gone = dict.fromkeys(self._blocks), {}
        # Removals come last, since a block that goes may be a new one's parent.
        return [*self._announce(), *self._withdraw()]

    def _add(self, event: Event) -> None:
        fields = event.fields
        size, parent = fields["block_size"], fields["parent_block_hash"]
        for number, name in enumerate(_names(event) if size else ()):
            self._references[name] += 1
            if name not in self._blocks:
                ahead, extras = fields["lookahead_token_ids"], fields["extra_keys"]
                self._blocks[name] = _Block(
                    parent,
                    array("I", fields["token_ids"][number * size : (number + 1) * size]).tobytes(),
                    ahead and tuple(ahead[number]),
                    extras and extras[number],
                    fields["kv_cache_spec_kind"],
                    fields["lora_id"],
                    fields["lora_name"],
                )
                _cancel_or_note(name, self._gone, self._unsent)
            parent = name[2]

    def _remove(self, event: Event) -> None:
        for name in filter(self._blocks.__contains__, _names(event)):
            self._references[name] -= 1
            if not self._references[name]:
                del self._references[name], self._blocks[name]
                _cancel_or_note(name, self._unsent, self._gone)

    def _announce(self) -> Iterator[Event]:
        sent = 0
        while self._unsent and sent < _BLOCKS_IN_A_STEP:
            chain = [self._unsent.popitem()[0]]
            while parent := self._unsent_parent(chain[-1]):
                del self._unsent[parent]
                chain.append(parent)
            sent += len(chain)
            while chain:
                run = [chain.pop()]
                while chain and chain[-1][0] == run[0][0]:
                    run.append(chain.pop())
                yield self._stored(run)

    def _unsent_parent(self, name: _Name) -> _Name | None:
        own, group, _ = name
        parent = self._blocks[name].parent or b""
        names = ((medium, group, parent) for medium in (own, *_MEDIA))
        return next(filter(self._unsent.__contains__, names), None)

    def _stored(self, run: list[_Name]) -> Event:
        blocks = [self._blocks[name] for name in run]
        first, extras = blocks[0], [block.extra_keys for block in blocks]
        tokens = array("I", b"".join(block.tokens for block in blocks)).tolist()
        ahead = [list(block.lookahead) for block in blocks if block.lookahead is not None]
        fields = {
            "parent_block_hash": first.parent,
            "token_ids": tokens,
            "lookahead_token_ids": ahead or None,
            "extra_keys": extras if any(extras) else None,
            "block_size": len(tokens) // len(blocks),
            "lora_id": first.lora_id,
            "lora_name": first.lora_name,
            "kv_cache_spec_kind": first.kind,
            "medium": run[0][0],  # With no locality: Dynamo drops what is REMOTE.
            "group_idx": run[0][1],
        }
        return Event(True, [name[2] for name in run], fields)

    def _withdraw(self) -> Iterator[Event]:
        hashes = defaultdict(list)
        for medium, group, block_hash in self._gone:
            hashes[medium, group].append(block_hash)
        self._gone = {}
        for (medium, group), removed in hashes.items():
            yield Event(False, removed, {"medium": medium, "group_idx": group})


def _names(event: Event) -> list[_Name]:
    medium, group = event.fields["medium"], event.fields["group_idx"]
    return [(medium, group, block_hash) for block_hash in event.hashes]


def _cancel_or_note(name: _Name, opposite: dict[_Name, None], news: dict[_Name, None]) -> None:
    if name in opposite:
        del opposite[name]
    else:
        news[name] = None

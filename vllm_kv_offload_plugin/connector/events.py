"""KV events for cache-aware routers, in the form that vLLM's own connector publishes.

The unit is one group's chunk. It counts as stored while its last block is.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ..cache.groups import Kind
from ..cache.keys import Keys
from .model import Model
from .requests import Tracked


class Origin(NamedTuple):
    """As much of a request as an event needs. It may outlive the request."""

    keys: Keys
    hashes: Sequence[bytes] | None
    """None if they may not stand for the tokens, as in a streaming session."""
    tokens: Sequence[int]
    lora: Any

    @classmethod
    def of(cls, tracked: Tracked) -> "Origin":
        request = tracked.request
        is_plain = not request.resumable and request.prompt_embeds is None
        hashes = request.block_hashes if is_plain else None
        return cls(tracked.keys, hashes, request.all_token_ids, request.lora_request)


class Events:
    def __init__(self, model: Model, self_describing: bool, lookahead: int) -> None:
        self.model = model
        self.self_describing = self_describing
        self.lookahead = lookahead
        self.pending: list[Any] = []

    def take(self) -> list[Any]:
        events, self.pending = self.pending, []
        return events


class Announcer:
    """Speaks for RAM, or for one tier."""

    def __init__(self, events: Events, medium: str, locality: str | None = None) -> None:
        self._events = events
        self._model = events.model
        self._place = {"medium": medium, "locality": locality}
        # The cache knows only a chunk's last hash, but its removal must name all that were told.
        self._other_hashes: list[dict[bytes, bytes]] = [{} for _ in events.model.layout.groups]

    def chunks_ended_by(self, group: int, blocks: range) -> range:
        layout = self._model.layout
        size = layout.chunk_tokens // layout.groups[group].block_tokens
        return range(blocks.start // size, blocks.stop // size)

    def stored(self, origin: Origin, group: int, chunks: Iterable[int]) -> None:
        model, events = self._model, self._events
        common: dict[str, Any] = {"group_idx": model.vllm_group_ids[group], **self._place}
        describes = False
        if events.self_describing:
            common["kv_cache_spec_kind"], common["kv_cache_spec_sliding_window"] = (
                model.event_specs[group]
            )
            # A window's hashes stand for no prefix that could be resumed.
            describes = model.layout.groups[group].kind in (Kind.FULL, Kind.MAMBA)
        for chunk in chunks:
            if describes and origin.hashes is not None:
                fields = self._describe(origin, origin.hashes, group, chunk)
            else:
                fields = {
                    "block_hashes": [maybe_convert_block_hash(origin.keys[chunk])],
                    "parent_block_hash": None,
                    "token_ids": [],
                    "block_size": 0,
                    "lora_id": None,
                    "lora_name": None,
                }
            events.pending.append(BlockStored(**fields, **common))

    def _describe(
        self, origin: Origin, all_hashes: Sequence[bytes], group: int, chunk: int
    ) -> dict[str, Any]:
        model, lookahead = self._model, self._events.lookahead
        size, is_state = (
            model.layout.groups[group].block_tokens,
            model.layout.groups[group].is_sparse,
        )
        end = (chunk + 1) * model.layout.chunk_tokens
        start = end - (size if is_state else model.layout.chunk_tokens)
        ends = range(start + size, end + 1, size)
        hashes = [all_hashes[tokens // model.hash_tokens - 1] for tokens in ends]
        if len(hashes) > 1:
            self._other_hashes[group][hashes[-1]] = b"".join(hashes[:-1])
        parent = all_hashes[start // model.hash_tokens - 1] if start else None
        ahead = [list(origin.tokens[tokens : tokens + lookahead]) for tokens in ends]
        return {
            "block_hashes": list(map(maybe_convert_block_hash, hashes)),
            "parent_block_hash": parent and maybe_convert_block_hash(parent),
            "token_ids": [] if is_state else list(origin.tokens[start:end]),
            "lookahead_token_ids": ahead if lookahead else None,
            "block_size": size,
            "lora_id": origin.lora and origin.lora.adapter_id,
            "lora_name": origin.lora and origin.lora.name,
        }

    def removed(self, group: int, keys: Iterable[bytes]) -> None:
        hashes: list[bytes] = []
        for key in keys:
            if others := self._other_hashes[group].pop(key, None):
                hashes += Keys.from_packed(others, len(key))
            hashes.append(key)
        if hashes:
            self._events.pending.append(
                BlockRemoved(
                    block_hashes=list(map(maybe_convert_block_hash, hashes)),
                    group_idx=self._model.vllm_group_ids[group],
                    **self._place,
                )
            )

"""Our KV events, as vLLM's publisher takes them."""

from collections.abc import Iterable

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ..observe.events import Event


def to_vllm(events: Iterable[Event]) -> list[BlockStored | BlockRemoved]:
    converted = []
    for is_stored, hashes, fields in events:
        if parent := fields.get("parent_block_hash"):
            fields["parent_block_hash"] = maybe_convert_block_hash(parent)
        kind = BlockStored if is_stored else BlockRemoved
        converted.append(kind(block_hashes=list(map(maybe_convert_block_hash, hashes)), **fields))
    return converted

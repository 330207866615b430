"""A stand-in for vLLM's block pool and prefix cache, with one device block for each of a trace's.

Only full attention takes room. One placeholder, which is never free, holds all windows and states.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ..cache.groups import KVLayout
from ..vllm import protocols
from ..vllm.protocols import Request


@dataclass(eq=False, slots=True)
class Block:
    block_id: int
    block_hash: bytes | None = None
    ref_cnt: int = 0
    is_null: bool = False
    block_hash_num_tokens: int | None = None
    queue: "OrderedDict[Block, None] | None" = None
    """Where it waits, while it is free."""
    on_reuse: Callable[[Any], None] | None = None


class BlockPool:
    num_hash_lookahead_tokens = 0

    def __init__(self, size: int) -> None:
        self.num_gpu_blocks = size + 1
        blocks = [Block(number, ref_cnt=1) for number in range(size + 1)]
        blocks[0].block_hash = b"placeholder"
        self.blocks: Sequence[protocols.Block] = blocks
        self.kv_event_queue: list[Any] = []
        self.cached: dict[bytes, Block] = {}
        self._queues = [OrderedDict[Block, None]() for _ in range(4)]
        self._evicted_first, self._empty, self._dropped_first, self._others = self._queues
        self.free_blocks(self.blocks[1:])

    def get_num_free_blocks(self) -> int:
        return sum(map(len, self._queues))

    def get_cached_block(self, block_hash: bytes, groups: list[int], /) -> list[Any] | None:
        return [self.cached[block_hash]] if block_hash in self.cached else None

    def take(self, count: int) -> list[Block]:
        taken: list[Block] = []
        for queue in self._queues:
            taken += [queue.popitem(False)[0] for _ in range(min(count - len(taken), len(queue)))]
        for block in taken:
            if block.block_hash and self.cached.get(block.block_hash) is block:
                del self.cached[block.block_hash]
            if block.on_reuse:
                block.on_reuse(block)
            block.ref_cnt, block.queue, block.block_hash, block.on_reuse = 1, None, None, None
        return taken

    def touch(self, blocks: Iterable[Any], /) -> None:
        for block in blocks:
            block.ref_cnt += 1
            if block.queue is not None:
                del block.queue[block]
                block.queue = None

    def free_blocks(self, blocks: Iterable[Any], /, evict_first: bool = False) -> None:
        self._release(blocks, self._empty, self._evicted_first if evict_first else self._others)

    def unpin_blocks(self, blocks: Iterable[Any], on_reuse: Callable[[Any], None]) -> None:
        for block in (blocks := list(blocks)):
            block.on_reuse = on_reuse
        self._release(blocks, self._others, self._others)

    def deprioritize_blocks(self, blocks: Iterable[Any]) -> None:
        self.touch(free := [block for block in blocks if not block.ref_cnt])
        self._release(free, self._dropped_first, self._dropped_first)

    def _release(self, blocks: Iterable[Block], if_empty: Any, if_cached: Any) -> None:
        for block in blocks:
            block.ref_cnt -= 1
            if not block.ref_cnt:
                block.queue = queue = if_cached if block.block_hash else if_empty
                queue[block] = None

    def evict_blocks(self, block_ids: set[int]) -> None:
        raise NotImplementedError("a replay never resets the cache")


class Device:
    """In place of vLLM's `KVCacheManager`, and of its coordinator."""

    single_type_managers: Sequence[Any] = ()

    def __init__(self, layout: KVLayout, size: int, enable_caching: bool) -> None:
        self._layout, self._pool, self.enable_caching = layout, BlockPool(size), enable_caching
        self.block_pool: protocols.BlockPool = self._pool
        self.coordinator: protocols.Coordinator = self
        self._tables: dict[str, list[Block]] = {}

    def _hit(self, request: Request) -> list[Any]:
        return list(takewhile(bool, map(self._pool.cached.get, request.block_hashes)))

    def get_num_cached_tokens(self, request: Request) -> int:
        return len(self._hit(request)) * self._layout.chunk_tokens

    def get_blocks(self, request_id: str) -> list[list[Any]]:
        table, size = self._tables[request_id], self._layout.chunk_tokens
        placeholder = [self._pool.blocks[0]]
        return [
            placeholder * (len(table) * size // group.block_tokens) if group.is_sparse else table
            for group in self._layout.groups
        ]

    def lacking(self, request: Request) -> int:
        """How many more free blocks its whole prompt takes."""
        held = self._tables.get(request.request_id)
        if held is None:
            held = [block for block in self._hit(request) if block.ref_cnt]
        return len(request.block_hashes) + 1 - len(held)

    def allocate(self, request: Request, tokens: int) -> None:
        if (table := self._tables.get(request.request_id)) is None:
            table = self._tables[request.request_id] = self._hit(request)
            self._pool.touch(table)
        table += self._pool.take(-(-tokens // self._layout.chunk_tokens) - len(table))

    def cache(self, request: Request, start: int, stop: int) -> None:
        """These tokens of it have their KV."""
        chunks = slice(start // self._layout.chunk_tokens, stop // self._layout.chunk_tokens)
        hashes = request.block_hashes[chunks] if self.enable_caching else ()
        for block, block_hash in zip(
            self._tables[request.request_id][chunks], hashes, strict=False
        ):
            block.block_hash, self._pool.cached[block_hash] = block_hash, block

    def free(self, request: Request) -> None:
        self._pool.free_blocks(reversed(self._tables.pop(request.request_id)))

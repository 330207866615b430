"""Keeps a store from publishing what a device block held after it was given to someone else.

vLLM frees window and Mamba blocks without notice, and zeroes a reused block before a connector
hears of it. So a store's blocks are pinned, which keeps them from reuse, or else watched, which
voids the store from the first reused block on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...vllm.protocols import Block, BlockPool

# Of the device's blocks. Beyond this share, the oldest pins become watches.
_MOST_PINNED = 0.25


class _PoolLog:
    """When each watched block was last handed out, on a clock that ticks with each such event."""

    def __init__(self, num_blocks: int) -> None:
        self.now = 0
        self.reused_at = [0] * num_blocks
        self.quarantined_blocks = 0

    def __call__(self, block: Block) -> None:
        self.now += 1
        self.reused_at[block.block_id] = self.now


# A block has one watcher, so connectors that share a pool must share that too.
_POOL_LOGS: WeakKeyDictionary[BlockPool, _PoolLog] = WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class Source:
    """Device blocks that one transfer reads."""

    owner: object
    blocks: Sequence[Block]
    watched_since: int | None = None
    unmoved: Sequence[Block] = ()
    """Watched blocks that vLLM may yet free to the front of its queue."""
    moved: list[Block] = field(default_factory=list)


Spared = Mapping[int, bytes | None]
"""By id, the former hash of blocks that vLLM has handed to a load which has not begun."""


class Cached(NamedTuple):
    """Blocks in the device's prefix cache. One that is handed on loses its hash object for good."""

    blocks: Sequence[Block]
    hashes: Sequence[bytes | None]

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Cached":
        return cls(blocks, [block.block_hash for block in blocks])

    def part(self, start: int, stop: int) -> "Cached":
        return Cached(self.blocks[start:stop], self.hashes[start:stop])

    def is_intact(self, position: int) -> bool:
        return self.blocks[position].block_hash is self.hashes[position]

    def intact_blocks(self) -> list[Block]:
        pairs = zip(self.blocks, self.hashes, strict=True)
        return [block for block, held in pairs if held and block.block_hash is held]

    def intact(self, spared: Spared) -> int:
        """How many of the first blocks still hold what they did."""
        for count, (block, held) in enumerate(zip(self.blocks, self.hashes, strict=True)):
            if not held or (
                block.block_hash is not held and spared.get(block.block_id) is not held
            ):
                return count
        return len(self.blocks)


class DeviceBlocks:
    """The one owner of our pins and watches, and of the order of vLLM's free blocks."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._log = _POOL_LOGS.setdefault(pool, _PoolLog(pool.num_gpu_blocks))
        self._limit = int(pool.num_gpu_blocks * _MOST_PINNED)
        self._pinned: dict[Source, None] = {}
        self._pinned_blocks = 0
        self._unmoved: dict[Source, None] = {}

    @staticmethod
    def can_order(pool: BlockPool) -> bool:
        return hasattr(pool, "deprioritize_blocks")

    def drop_first(self, cached: Cached) -> None:
        """Have vLLM hand these on before other cached blocks, and their last one first."""
        intact = cached.intact_blocks()
        self._pool.deprioritize_blocks(reversed(intact))  # type: ignore[attr-defined]

    def hand_on_next(self, blocks: Sequence[Block]) -> None:
        """Have vLLM hand these on before all others."""
        free = [block for block in blocks if not block.ref_cnt]
        self._pool.touch(free)
        self._pool.free_blocks(free, evict_first=True)

    def pin(self, owner: object, blocks: Sequence[Block]) -> Source:
        self._pool.touch(blocks)
        source = Source(owner, blocks)
        self._pinned[source] = None
        self._pinned_blocks += len(blocks)
        while self._pinned_blocks > self._limit:
            self._watch(next(iter(self._pinned)))
        return source

    def watch_owned(self, owner: object) -> None:
        """A finished or preempted request leaves no pins, so a reset or sleep can follow."""
        for source in [source for source in self._pinned if source.owner is owner]:
            self._watch(source)

    def watch_all(self) -> bool:
        """Give way to the engine. Returns whether that freed a block."""
        free = self._pool.get_num_free_blocks()
        for source in list(self._pinned):
            self._watch(source)
        return bool(self._pool.get_num_free_blocks() > free)

    def _watch(self, source: Source) -> None:
        self._forget_pin(source)
        source.watched_since = self._log.now
        self._pool.unpin_blocks(reversed(source.blocks), self._log)
        source.unmoved = [b for b in source.blocks if b.ref_cnt and b.block_hash is None]
        if source.unmoved:
            self._unmoved[source] = None

    def _forget_pin(self, source: Source) -> None:
        del self._pinned[source]
        self._pinned_blocks -= len(source.blocks)

    def postpone_reuse(self) -> None:
        """vLLM hands out freed blocks that have no hash first. Move watched ones to the back."""
        for source in list(self._unmoved):
            freed = self._free_and_intact(source, source.unmoved)
            self._pool.touch(freed)
            self._pool.unpin_blocks(reversed(freed), self._log)
            source.moved += freed
            source.unmoved = [block for block in source.unmoved if block.ref_cnt]
            if not source.unmoved:
                del self._unmoved[source]

    def _free_and_intact(self, source: Source, blocks: Sequence[Block]) -> list[Block]:
        since, reused_at = source.watched_since, self._log.reused_at
        assert since is not None
        return [b for b in blocks if not b.ref_cnt and reused_at[b.block_id] <= since]

    def intact(self, source: Source, blocks: Sequence[Block]) -> int:
        """How many of the first `blocks`, which are among the source's, were never handed on."""
        since = source.watched_since
        if since is not None and self._log.now > since:
            for intact, block in enumerate(blocks):
                if self._log.reused_at[block.block_id] > since:
                    return intact
        return len(blocks)

    def release(self, source: Source) -> None:
        """Nothing more will be copied from it."""
        if source.watched_since is None:
            self._forget_pin(source)
            self._pool.free_blocks(reversed(source.blocks))
            return
        self._unmoved.pop(source, None)
        # Back to the front, or cached blocks would be evicted before these empty ones.
        moved = [b for b in self._free_and_intact(source, source.moved) if b.block_hash is None]
        self._pool.touch(moved)
        self._pool.free_blocks(moved)

    def withhold(self, blocks: Sequence[Block]) -> Callable[[], None]:
        """Let vLLM hand these blocks to nobody, until the result is called."""

        def release() -> None:
            self._pool.free_blocks(blocks)
            self._log.quarantined_blocks -= len(blocks)

        self._pool.touch(blocks)
        self._log.quarantined_blocks += len(blocks)
        return release

    @property
    def quarantined_blocks(self) -> int:
        """By any connector on this pool."""
        return self._log.quarantined_blocks

    def device_is_idle(self) -> bool:
        """Whether no block is in use, other than in quarantine."""
        used = self._pool.num_gpu_blocks - 1 - self._pool.get_num_free_blocks()
        return bool(used == self.quarantined_blocks)

    def uncache_if_in_use(self) -> None:
        """With blocks in use, the device's own reset fails. Its hits would bring old KV back."""
        pool = self._pool
        if pool.get_num_free_blocks() < pool.num_gpu_blocks - 1:
            pool.evict_blocks(set(range(1, pool.num_gpu_blocks)))

"""Remembers whose blocks the device's prefix cache holds. vLLM knows only their hashes."""

from collections.abc import Iterable, Sequence

from ...cache.authors import names_of
from ...vllm.model import Model
from ...vllm.protocols import Block, DeviceCache


class DeviceAuthors:
    """In two generations. What the device still has of the old one moves on, a little at a time."""

    def __init__(self, model: Model, device: DeviceCache) -> None:
        self._pool, self._groups = device.block_pool, len(device.coordinator.single_type_managers)
        largest = max(group.block_tokens for group in model.layout.groups)
        self._most = 2 * self._pool.num_gpu_blocks * largest // model.hash_tokens
        self._young: dict[bytes, bytes] = {}
        self._old: dict[bytes, bytes] = {}

    def note(self, hashes: Sequence[bytes], author: bytes) -> None:
        young, old, before = self._young, self._old, len(self._young)
        young.update(dict.fromkeys(hashes, author))
        for _ in range(min(2 * (len(young) - before), len(old))):
            block_hash, owner = old.popitem()
            if block_hash not in young and self._find(block_hash):
                young[block_hash] = owner
        if not old and len(young) > self._most:
            self._young, self._old = {}, young

    def erase(self, name: bytes) -> int:
        """Returns the blocks that can no longer hit."""
        authors = self._old | self._young
        erased = {author for author in set(authors.values()) if name in names_of(author)}
        return self.evict(own for own, author in authors.items() if author in erased)

    def evict(self, hashes: Iterable[bytes]) -> int:
        blocks = 0
        for block_hash in hashes:
            while block := self._find(block_hash):  # Several may hold the same.
                self._pool.evict_blocks({block.block_id})
                blocks += 1
        return blocks

    def _find(self, block_hash: bytes) -> Block | None:
        for group in range(self._groups):
            if found := self._pool.get_cached_block(block_hash, [group]):
                return found[0]
        return None

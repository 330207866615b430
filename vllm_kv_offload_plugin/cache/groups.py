"""A model's KV groups, and which blocks each one needs to resume a request."""

from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    FULL = "full attention"
    SLIDING_WINDOW = "sliding window"
    CHUNKED_LOCAL = "chunked local attention"
    MAMBA = "Mamba"


@dataclass(frozen=True, slots=True)
class KVGroup:
    """Layers that share one block table."""

    index: int
    """Its position among the offloaded groups."""
    kind: Kind
    block_tokens: int
    span_tokens: int = 0
    """How far a sliding window reaches back, or the size of a local attention chunk."""
    is_drafter: bool = False
    """Whether it is a draft model's window, which is read only at the end of a prompt."""

    @property
    def is_sparse(self) -> bool:
        """Whether it is kept only at resume points."""
        return self.kind is not Kind.FULL

    def needed_blocks(self, end_tokens: int, request_tokens: int = 0) -> range:
        """The blocks that a request needs to go on from `end_tokens`, a block boundary.

        The longer the request, the fewer of a drafter's it needs. The others don't depend on it.
        """
        if self.kind is Kind.FULL:
            first_token = 0
        elif self.kind is Kind.SLIDING_WINDOW:
            first_token = max(end_tokens, request_tokens * self.is_drafter) - self.span_tokens
        elif self.kind is Kind.CHUNKED_LOCAL:
            first_token = end_tokens - end_tokens % self.span_tokens
        else:
            first_token = end_tokens - 1
        stop = end_tokens // self.block_tokens
        return range(min(max(first_token, 0) // self.block_tokens, stop), stop)


@dataclass(frozen=True, slots=True)
class KVLayout:
    groups: tuple[KVGroup, ...]
    chunk_tokens: int
    """The unit of keys, hits and eviction: a whole number of every group's blocks."""

    def chunk_blocks(self, group: KVGroup) -> int:
        return self.chunk_tokens // group.block_tokens

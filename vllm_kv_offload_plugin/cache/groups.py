"""A model's KV groups, and which blocks each one needs to resume a request."""

from dataclasses import dataclass, field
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
    is_sparse: bool = field(init=False, repr=False)
    """Whether it is kept only at resume points."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_sparse", self.kind is not Kind.FULL)

    def needed_blocks(self, end_tokens: int, request_tokens: int = 0) -> range:
        """The blocks that a request needs to go on from `end_tokens`, a block boundary.

        The longer the request, the fewer of a drafter's it needs. The others don't depend on it.
        """
        stop = end_tokens // self.block_tokens
        if not self.is_sparse:
            return range(stop)
        if self.is_drafter and request_tokens > end_tokens:
            first_token = min(request_tokens - self.span_tokens, end_tokens)
        elif self.kind is Kind.SLIDING_WINDOW:
            first_token = end_tokens - self.span_tokens
        elif self.kind is Kind.CHUNKED_LOCAL:
            first_token = end_tokens - end_tokens % self.span_tokens
        else:
            first_token = end_tokens - 1
        return range(first_token // self.block_tokens if first_token > 0 else 0, stop)


@dataclass(frozen=True, slots=True)
class KVLayout:
    groups: tuple[KVGroup, ...]
    chunk_tokens: int
    """The unit of keys, hits and eviction: a whole number of every group's blocks."""
    is_hybrid: bool = field(init=False, repr=False)
    """Whether it has windows or states."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_hybrid", any(group.is_sparse for group in self.groups))

    def chunk_blocks(self, group: KVGroup) -> int:
        return self.chunk_tokens // group.block_tokens

"""Keeps loads from filling the device of a model that resumes inside a block.

vLLM can't preempt a request that loads, and reserves nothing for the copy of a partly filled block.
So such requests could fill the device, and all wait for ever.
"""

from ...vllm.model import Model
from ...vllm.protocols import BlockPool
from ..phases import Phase
from ..requests import Tracked

# In each group: a copy of the loaded block, the next block, and a checkpoint.
_SPARE_BLOCKS = 3


class Loaders:
    def __init__(self, model: Model, pool: BlockPool) -> None:
        self._groups, self._pool = model.layout.groups, pool
        self._is_needed = model.resumes_inside_blocks
        self._loaders: set[Tracked] = set()
        """Those that any connector may be loading."""

    def allocated(self, tracked: Tracked) -> None:
        if self._is_needed:
            self._loaders.add(tracked)

    def finished(self, tracked: Tracked) -> None:
        self._loaders.discard(tracked)

    def may_join(self, tracked: Tracked) -> bool:
        """Whether all of them could still run if this request loaded too."""
        self._loaders = set(filter(_is_loading, self._loaders))
        if not self._loaders:
            return True
        requests = [each.request for each in self._loaders]
        lacking = [tracked.length, *(r.num_tokens - r.num_computed_tokens for r in requests)]
        needed = sum(
            _SPARE_BLOCKS + (0 if group.is_sparse else tokens // group.block_tokens)
            for tokens in lacking
            for group in self._groups
        )
        return needed <= self._pool.get_num_free_blocks()


def _is_loading(tracked: Tracked) -> bool:
    return tracked.phase is Phase.LOADING and tracked.request.status.name != "RUNNING"

"""Guards a model that resumes inside a block, where vLLM copies the block that is partly hit."""

from ...vllm.model import Model
from ...vllm.protocols import DeviceCache, Request
from ..phases import Phase
from ..requests import Tracked

# In each group: a copy of the loaded block, the next block, and a checkpoint.
_SPARE_BLOCKS = 3


class PartialBlocks:
    def __init__(self, model: Model, device: DeviceCache) -> None:
        self._model, self._device = model, device
        self._groups = model.groups_and_ids
        self._largest_block = max(group.block_tokens for group in model.layout.groups)
        self.started: set[Tracked] = set()
        """Those that have had blocks, and have not finished."""

    def may_load(self, tracked: Tracked) -> bool:
        """Whether all that any connector is loading could still run if this request loaded too.

        vLLM can't preempt a request that loads, and reserves nothing for that copy. So such
        requests could fill the device, and all wait for ever.
        """
        loading = [each.request for each in self.started if each.phase is Phase.LOADING]
        lacking = [r.num_tokens - r.num_computed_tokens for r in loading if not _is_running(r)]
        if not lacking:
            return True
        needed = sum(
            _SPARE_BLOCKS + (0 if group.is_sparse else tokens // group.block_tokens)
            for tokens in (tracked.length, *lacking)
            for group in self._model.layout.groups
        )
        return needed <= self._device.block_pool.get_num_free_blocks()

    def must_wait(self, tracked: Tracked, hit: int) -> bool:
        """Whether another request is about to fill the block that follows the device's `hit`.

        vLLM tells us only the hit's whole blocks, and may add a part of the next one. It copies
        that before the forward pass, even if that pass is to compute it. This wait has no deadline,
        since its end would give a wrong token. It ends when the other moves on.
        """
        first = slice(hit // self._model.hash_tokens, hit // self._model.hash_tokens + 1)
        if not (next_hash := tracked.request.block_hashes[first]):
            return False
        return any(
            other.num_computed_tokens < min(hit + self._largest_block, other.num_tokens - 1)
            and _is_running(other)
            and other.block_hashes[first] == next_hash
            and self._has_block_after(other.request_id, hit)
            for other in (each.request for each in self.started)
        )

    def _has_block_after(self, request_id: str, hit: int) -> bool:
        blocks = self._device.coordinator.get_blocks(request_id)
        return any(
            len(blocks[number]) * group.block_tokens > hit
            for group, number in self._groups
            if not group.is_sparse
        )


def _is_running(request: Request) -> bool:
    return request.status.name == "RUNNING"

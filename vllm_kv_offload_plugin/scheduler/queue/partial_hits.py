"""vLLM copies a partly hit block before the forward pass, even if that pass is to compute it."""

from ...vllm.model import Model
from ...vllm.protocols import DeviceCache
from ..requests import Tracked


class PartialHits:
    def __init__(self, model: Model, device: DeviceCache) -> None:
        self._model, self._device = model, device
        self._groups = list(zip(model.layout.groups, model.vllm_group_ids, strict=True))
        self._largest_block = max(group.block_tokens for group in model.layout.groups)
        self._started: set[Tracked] = set()

    def allocated(self, tracked: Tracked) -> None:
        if self._model.resumes_inside_blocks:
            self._started.add(tracked)

    def finished(self, tracked: Tracked) -> None:
        self._started.discard(tracked)

    def must_wait(self, tracked: Tracked, hit: int) -> bool:
        """Whether another request is about to fill the block that follows the device's `hit`.

        vLLM tells us only the hit's whole blocks, and may add a part of the next one. This wait
        has no deadline, since its end would give a wrong token. It ends when the other moves on.
        """
        if not self._started:
            return False
        first = slice(hit // self._model.hash_tokens, hit // self._model.hash_tokens + 1)
        if not (next_hash := tracked.request.block_hashes[first]):
            return False
        return any(
            other.num_computed_tokens < min(hit + self._largest_block, other.num_tokens - 1)
            and other.status.name == "RUNNING"
            and other.block_hashes[first] == next_hash
            and self._has_block_after(other.request_id, hit)
            for other in (each.request for each in self._started)
        )

    def _has_block_after(self, request_id: str, hit: int) -> bool:
        blocks = self._device.coordinator.get_blocks(request_id)
        return any(
            len(blocks[number]) * group.block_tokens > hit
            for group, number in self._groups
            if not group.is_sparse
        )

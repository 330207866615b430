"""vLLM copies a partly hit block before the forward pass, even if that pass is to compute it."""

from collections.abc import Iterable

from ...vllm.model import Model
from ...vllm.protocols import DeviceCache
from ..requests import Tracked


def is_computed_in_this_step(
    model: Model, device: DeviceCache, tracked: Tracked, hit: int, others: Iterable[Tracked]
) -> bool:
    """Whether another request is about to fill the block that follows the device's `hit`.

    vLLM tells us only the hit's whole blocks, and may add a part of the next one.
    """
    groups = list(zip(model.layout.groups, model.vllm_group_ids, strict=True))
    end = hit + max(group.block_tokens for group, _ in groups)
    first = slice(hit // model.hash_tokens, hit // model.hash_tokens + 1)
    if not (next_hash := tracked.request.block_hashes[first]):
        return False
    for other in (each.request for each in others):
        is_behind = other.num_computed_tokens < min(end, other.num_tokens - 1)
        if is_behind and other.status.name == "RUNNING" and other.block_hashes[first] == next_hash:
            blocks = device.coordinator.get_blocks(other.request_id)
            if any(len(blocks[n]) * g.block_tokens > hit for g, n in groups if not g.is_sparse):
                return True
    return False

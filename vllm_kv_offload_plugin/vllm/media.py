"""Digests one of a request's images, sounds or videos, as vLLM's processor has left it."""

from typing import Any

from ..messages import MediaSettings

# The scheduler reads an item as its request arrives, which must not hold up a step for long.
_LARGEST_BYTES = 256 << 20


def digest_item(item: Any, settings: MediaSettings) -> bytes | None:
    """None if the scheduler does not have its tensors, or they are too large."""
    from vllm.multimodal.hasher import MultiModalHasher

    # With the cache in shared memory, only an address comes here.
    if not item.data or getattr(item, "is_metadata_only", False) or "monotonic_id" in item.data:
        return None
    tensors = item.data.get_data()
    if _size(list(tensors.values())) > _LARGEST_BYTES:
        return None
    try:
        digest = MultiModalHasher.hash_kwargs(
            settings.algorithm,
            settings=settings.digest,
            modality=item.modality,
            tensors=dict(sorted(tensors.items())),
            embedded=item.mm_position.is_embed,
        )
    except TypeError:  # A dtype that NumPy lacks.
        return None
    return bytes.fromhex(digest)


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return int(getattr(value, "nbytes", 0))

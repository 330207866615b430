"""Reading vLLM's block tables."""

from array import array
from collections.abc import Sequence
from operator import attrgetter

from .protocols import Block, DeviceCache

_block_id = attrgetter("block_id")
_is_null = attrgetter("is_null")


def block_ids(blocks: Sequence[Block]) -> "array[int]":
    return array("i", list(map(_block_id, blocks)))


def backed_tail(blocks: Sequence[Block]) -> Sequence[Block]:
    """The blocks after the last null one, which stands for no memory and is never copied."""
    nulls = bytes(map(_is_null, blocks))
    return blocks[nulls.rfind(True) + 1 :]


def free_below_window(device: DeviceCache, group_id: int, request_id: str, tokens: int) -> None:
    """Have a window group give up the blocks that a request of this length will never read."""
    manager = device.coordinator.single_type_managers[group_id]
    manager.remove_skipped_blocks(request_id, tokens)

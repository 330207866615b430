"""Reading vLLM's block tables, which may have tens of thousands of blocks."""

import struct
from array import array
from collections.abc import Sequence

from .protocols import Block, DeviceCache


def block_ids(blocks: Sequence[Block]) -> "array[int]":
    # `struct` converts a list three times as fast as `array` does.
    return array("i", struct.pack(f"{len(blocks)}i", *[block.block_id for block in blocks]))


def backed_tail(blocks: Sequence[Block]) -> Sequence[Block]:
    """The blocks after the last null one, which stands for no memory and is never copied."""
    for count, block in enumerate(reversed(blocks)):
        if block.is_null:
            return blocks[len(blocks) - count :]
    return blocks


def free_below_window(device: DeviceCache, group_id: int, request_id: str, tokens: int) -> None:
    """Have a window group give up the blocks that a request of this length will never read."""
    manager = device.coordinator.single_type_managers[group_id]
    manager.remove_skipped_blocks(request_id, tokens)

"""Reading vLLM's block tables."""

from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

_block_id = attrgetter("block_id")
_is_null = attrgetter("is_null")


def block_ids(blocks: Sequence[Any]) -> "array[int]":
    return array("i", list(map(_block_id, blocks)))


def backed_tail(blocks: Sequence[Any]) -> Sequence[Any]:
    """The blocks after the last null one, which stands for no memory and is never copied."""
    nulls = bytes(map(_is_null, blocks))
    return blocks[nulls.rfind(True) + 1 :]

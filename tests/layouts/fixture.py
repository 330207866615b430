"""The KV tensors that vLLM allocates on a GPU, as recorded in `layouts.jsonl`. Needs no vLLM."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

PATH = Path(__file__).with_name("layouts.jsonl")


class Tensor(NamedTuple):
    """Layers with views of one shape. Layer `l`'s starts at `offset + l * layer_stride`."""

    layers: int
    offset: int
    layer_stride: int
    block_stride: int
    page_bytes: int
    content_bytes: int
    """The page without its padding. With `kernel_blocks` > 1, each of those starts at a multiple
    of `page_bytes / kernel_blocks`, so a padded page has KV beyond these bytes and its view."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    """In elements, like `shape`. The other offsets and strides are in bytes."""
    kernel_blocks: int
    """How many blocks the kernels make of a page. The view need not show them."""


class Group(NamedTuple):
    manager: str
    block_tokens: int
    is_cacheable: bool
    aliases: int
    """Further layers, which share the KV of one in `tensors`."""
    peer_pieces: int | None
    """The copies that vLLM's own connector issues for a block. None if it refuses or skips it."""
    peer_bytes: int | None
    tensors: tuple[Tensor, ...]


class Case(NamedTuple):
    name: str
    model: str
    layout: str
    is_forced: bool
    """Whether vLLM would refuse this layout, had it been asked for in the usual way."""
    num_blocks: int
    buffer_bytes: int
    specs_from: str
    backends: tuple[str, ...]
    groups: tuple[Group, ...]


def allocate(
    case: Case, device: torch.device | str
) -> tuple[torch.Tensor, list[list[torch.Tensor]]]:
    """A zeroed buffer, and each group's views of it, one for each layer that is no alias."""
    raw = torch.zeros(case.buffer_bytes, dtype=torch.uint8, device=device)
    return raw, [[v for t in group.tensors for v in _views(raw, t)] for group in case.groups]


def _views(raw: torch.Tensor, tensor: Tensor) -> list[torch.Tensor]:
    typed = raw.view(tensor.dtype)
    starts = (tensor.offset + layer * tensor.layer_stride for layer in range(tensor.layers))
    return [typed.as_strided(tensor.shape, tensor.stride, at // typed.itemsize) for at in starts]


def _typed(fields: dict) -> Tensor | Group | Case:
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    if "dtype" in fields:
        return Tensor(**fields | {"dtype": getattr(torch, fields["dtype"])})
    return Group(**fields) if "tensors" in fields else Case(**fields)


CASES: list[Case] = [json.loads(line, object_hook=_typed) for line in PATH.read_text().splitlines()]

"""Where each block's bytes lie in the device's cache, found from the tensors' strides."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch


class DevicePages:
    """One worker's KV cache as opaque bytes.

    `regions[group]` are uint8 views of shape `[num_blocks, bytes]`. Row `b` of each, side by
    side, is all that block `b` holds for that group.
    """

    def __init__(
        self, layers: Sequence[Sequence[torch.Tensor]], num_blocks: int, device: torch.device
    ) -> None:
        """`layers` has each group's tensors. Their first dimension runs over the blocks."""
        self.device = device
        self.num_blocks = num_blocks
        self.layers = [[_by_block(tensor, num_blocks) for tensor in group] for group in layers]
        self.regions = [_regions(group) for group in self.layers]
        self.block_bytes = tuple(sum(r.shape[1] for r in group) for group in self.regions)


def _by_block(tensor: torch.Tensor, num_blocks: int) -> torch.Tensor:
    """A kernel may split each block into several of its own: gather them under one index."""
    if tensor.shape[0] % num_blocks:
        raise ValueError(
            f"A KV tensor of shape {tuple(tensor.shape)} does not start with a multiple of the "
            f"{num_blocks} blocks, so its pages can't be found. Use another attention backend."
        )
    return torch.unflatten(tensor, 0, (num_blocks, -1))


def _contiguous_pieces(layer: torch.Tensor) -> Iterator[tuple[int, int]]:
    """Block 0's bytes, as (offset in the storage, length)."""
    item = layer.element_size()
    dims = sorted(
        (stride * item, size)
        for stride, size in zip(layer.stride()[1:], layer.shape[1:], strict=True)
        if size > 1
    )
    length = item
    while dims and dims[0][0] == length:
        length *= dims.pop(0)[1]
    for steps in product(*(range(0, stride * size, stride) for stride, size in dims)):
        yield int(layer.storage_offset()) * item + sum(steps), length


def _regions(layers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Cover the layers' bytes with few regions: aliases count once, and neighbours merge."""
    families: dict[tuple[int, int], tuple[torch.Tensor, list[tuple[int, int]]]] = {}
    for layer in layers:
        family = (layer.untyped_storage().data_ptr(), layer.stride(0) * layer.element_size())
        families.setdefault(family, (layer, []))[1].extend(_contiguous_pieces(layer))
    regions = []
    for (_, stride), (layer, pieces) in families.items():
        spans: list[list[int]] = []
        for start, length in sorted(set(pieces)):
            if spans and start <= spans[-1][1] and start + length - spans[-1][0] <= stride:
                spans[-1][1] = max(spans[-1][1], start + length)
            else:
                spans.append([start, start + length])
        for start, stop in spans:
            view = torch.empty(0, dtype=torch.uint8, device=layer.device)
            shape = (layer.shape[0], stop - start)
            regions.append(view.set_(layer.untyped_storage(), start, shape, (stride, 1)))
    return regions

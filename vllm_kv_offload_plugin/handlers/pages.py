"""Where each block's bytes lie in the device's cache, found from the tensors' strides."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, product
from operator import itemgetter

import torch

# A gap this much smaller than the bytes before it is cheaper to copy than to skip.
_BYTES_PER_BRIDGED_BYTE = 3


class DevicePages:
    """One worker's KV cache as opaque bytes.

    `regions[group]` are uint8 views of shape `[num_blocks, bytes]`. Row `b` of each, side by
    side, is all that block `b` holds for that group.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[torch.Tensor]],
        num_blocks: int,
        device: torch.device,
        *,
        page_bytes: Sequence[Sequence[int]] | None = None,
        in_layer_order: bool = False,
    ) -> None:
        """`layers` has each group's tensors. Their first dimension runs over the blocks.

        A tensor need not show its page's padding, although kernels may keep KV there.
        `page_bytes` has the size of each tensor's whole page, or 0 if it shows all of it.
        Regions follow the memory's order, or with `in_layer_order` that of their layers.
        """
        self.device = device
        self.num_blocks = num_blocks
        self.layers = [[_by_block(tensor, num_blocks) for tensor in group] for group in layers]
        self.page_bytes = page_bytes or [[0] * len(group) for group in layers]
        self._in_layer_order = in_layer_order
        self.regions = [
            self._cover(list(map(_whole_page, group, sizes)), bridges=page_bytes is not None)
            for group, sizes in zip(self.layers, self.page_bytes, strict=True)
        ]
        self.block_bytes = tuple(sum(r.shape[1] for r in group) for group in self.regions)

    def shown_regions(self, group: int) -> list[torch.Tensor]:
        """Like `regions[group]`, but with only the bytes that the layers' tensors show."""
        return self._cover(self.layers[group], bridges=False)

    def _cover(self, layers: Sequence[torch.Tensor], *, bridges: bool) -> list[torch.Tensor]:
        def first_layer(region: torch.Tensor) -> int:
            distances = (region.data_ptr() - layer.data_ptr() for layer in layers)
            return next(n for n, gap in enumerate(distances) if 0 <= gap < region.stride(0))

        regions = _regions(layers, bridges=bridges)
        return sorted(regions, key=first_layer) if self._in_layer_order else regions


def places_in_block(pages: DevicePages, group: int, parts: Iterable[torch.Tensor]) -> list[range]:
    """Where the rows of `parts`, which lie within the group's regions, are in a block's bytes."""
    place = _placer(pages.regions[group])
    return [place(part.data_ptr(), part.shape[1]) for part in parts]


def places_of_head(pages: DevicePages, group: int, layer: int, head: int) -> list[range]:
    """Where one head of a layer is in a block's bytes, token by token, with neighbours merged.

    vLLM shows a layer as [kernel block, head, token, content].
    """
    view, place = pages.layers[group][layer][0, :, head], _placer(pages.regions[group])
    (blocks, tokens, content), item = view.shape, view.itemsize
    if view.stride(1) == content:
        tokens, content = 1, tokens * content
    steps = product(range(blocks), range(tokens))
    starts = [(block * view.stride(0) + token * view.stride(1)) * item for block, token in steps]
    return [place(view.data_ptr() + start, content * item) for start in starts]


def _placer(regions: Sequence[torch.Tensor]) -> Callable[[int, int], range]:
    """Turns an address and a length in block 0 into a stretch of a block's bytes."""
    offsets = accumulate((region.shape[1] for region in regions), initial=0)
    starts = sorted(zip([region.data_ptr() for region in regions], offsets, strict=False))

    def place(address: int, length: int) -> range:
        first, offset = starts[bisect_right(starts, address, key=itemgetter(0)) - 1]
        return range(offset + address - first, offset + address - first + length)

    return place


def _by_block(tensor: torch.Tensor, num_blocks: int) -> torch.Tensor:
    """A kernel may split each block into several of its own: gather them under one index."""
    if tensor.shape[0] % num_blocks:
        raise ValueError(
            f"A KV tensor of shape {tuple(tensor.shape)} does not start with a multiple of the "
            f"{num_blocks} blocks, so its pages can't be found. Use another attention backend."
        )
    return torch.unflatten(tensor, 0, (num_blocks, -1))


def _whole_page(layer: torch.Tensor, page_bytes: int) -> torch.Tensor:
    if page_bytes <= layer[0].nbytes:
        return layer
    start, stride = (int(n) * layer.itemsize for n in (layer.storage_offset(), layer.stride(0)))
    is_one_stretch = max(at + length for at, length in _pieces(layer)) <= start + page_bytes
    fits = start + (len(layer) - 1) * stride + page_bytes <= layer.untyped_storage().nbytes()
    if not (is_one_stretch and page_bytes <= stride and fits):
        raise ValueError(
            f"A KV tensor shows {layer[0].nbytes} of the {page_bytes} bytes of its pages, and the "
            "others can't be found in this layout. Set VLLM_KV_CACHE_LAYOUT to LBNHC or LBHNC."
        )
    return _rows(layer, start, page_bytes)


def _rows(layer: torch.Tensor, start: int, length: int) -> torch.Tensor:
    view = torch.empty(0, dtype=torch.uint8, device=layer.device)
    stride = layer.stride(0) * layer.itemsize
    return view.set_(layer.untyped_storage(), start, (len(layer), length), (stride, 1))


def _pieces(layer: torch.Tensor) -> Iterator[tuple[int, int]]:
    """Block 0's contiguous stretches, as (offset in the storage, length)."""
    item = layer.itemsize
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


def _regions(layers: Iterable[torch.Tensor], *, bridges: bool) -> list[torch.Tensor]:
    """Cover the layers' bytes with few regions: aliases count once, and neighbours merge.

    With `bridges`, small gaps are covered too. Within one block's stride they are that block's
    own bytes, since vLLM gives a block to one group at a time.
    """
    families: dict[tuple[int, int], tuple[torch.Tensor, list[tuple[int, int]]]] = {}
    for layer in layers:
        family = (layer.untyped_storage().data_ptr(), layer.stride(0) * layer.itemsize)
        families.setdefault(family, (layer, []))[1].extend(_pieces(layer))
    regions = []
    for (_, stride), (layer, pieces) in families.items():
        spans: list[list[int]] = []
        for start, length in sorted(set(pieces)):
            first, stop = spans[-1] if spans else (-stride, -stride)
            gap = bridges * (stop - first) // _BYTES_PER_BRIDGED_BYTE
            if start <= stop + gap and start + length - first <= stride:
                spans[-1][1] = max(stop, start + length)
            else:
                spans.append([start, start + length])
        regions += [_rows(layer, start, stop - start) for start, stop in spans]
    return regions

"""A case of the fixture as the handlers see it, and as vLLM's own numbers describe it."""

import torch

from vllm_kv_offload_plugin.cache.frames import choose_frames
from vllm_kv_offload_plugin.handlers.handler import Copy
from vllm_kv_offload_plugin.handlers.pages import DevicePages
from vllm_kv_offload_plugin.handlers.pieces import PieceMap
from vllm_kv_offload_plugin.handlers.pool import HostPool

from .fixture import allocate


def open_cache(case, device="cpu"):
    """The raw buffer, the offloaded groups, their pages, and a pool for one block."""
    raw, views = allocate(case, device)
    groups = [group for group in case.groups if group.is_cacheable]
    pages = DevicePages(
        [layers for layers, group in zip(views, case.groups, strict=True) if group.is_cacheable],
        case.num_blocks,
        torch.device(device),
        page_bytes=[[t.page_bytes for t in g.tensors for _ in range(t.layers)] for g in groups],
    )
    block_frames, (frame_bytes,) = choose_frames([pages.block_bytes])
    return raw, groups, pages, HostPool(max(block_frames), frame_bytes, block_frames)


def page_ranges(case, group, block):
    """(start, stop) in the raw buffer of all that a block holds for a group."""
    ranges = []
    for tensor in group.tensors:
        # In these layouts a page's heads lie apart.
        heads = tensor.shape[1] if case.layout in ("LHBNC", "BHLNC") else 1
        for layer in range(tensor.layers):
            page = tensor.offset + layer * tensor.layer_stride + block * tensor.block_stride
            starts = (page + h * tensor.stride[1] * tensor.dtype.itemsize for h in range(heads))
            ranges += [(start, start + tensor.page_bytes // heads) for start in starts]
    return ranges


def piece_counts(case):
    """For one block of each group: (vLLM's connector, ours, ours if no two frames adjoin)."""
    _, groups, pages, pool = open_cache(case)
    piece_map = PieceMap(pages, pool)
    for index, group in enumerate(groups):
        frames = range(pool.block_frames[index])
        counts = (piece_map.pieces([Copy(index, [1], f)]).sizes for f in (frames, frames[::-1]))
        yield group.peer_pieces, *map(len, counts)

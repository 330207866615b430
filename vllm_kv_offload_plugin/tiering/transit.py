"""How much of the pool is kept for slots in transit, and the pieces that pass through them."""

from collections.abc import Sequence

from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.host_cache import frames_to_resume
from .link import TierTraits
from .request import Stretch

# Of the pool, or of the device if that is larger: its prefill is what must be carried. This much
# costs about half a point of hits, and mostly carries a step of prefill or more.
_SHARE = 1 / 32
# Of a full pack. Each piece becomes a pack, whose head and index would outweigh less KV than this.
_SHARE_OF_PACK = 1 / 16
_LARGEST_SHARE_OF_POOL = 1 / 4


def transit_frames(
    layout: KVLayout,
    block_frames: Sequence[int],
    total: int,
    device_blocks: int,
    tiers: Sequence[TierTraits],
) -> int:
    """At least a record for each tier. 0 if the pool is too small to spare that."""
    records = [
        max(_record_blocks(layout, g, tier) * block_frames[g.index] for g in layout.groups)
        for tier in tiers
    ]
    on_device = device_blocks * sum(block_frames) / len(block_frames)
    in_packs = sum(tier.pack_chunks for tier in tiers) * frames_to_resume(layout, block_frames, 1)
    wanted = max(total * _SHARE, on_device * _SHARE, in_packs * _SHARE_OF_PACK)
    wanted = min(wanted, total * _LARGEST_SHARE_OF_POOL)
    frames = max(int(wanted), len(tiers) * max(records)) if tiers else 0
    return frames if total - frames >= max(frames, frames_to_resume(layout, block_frames, 1)) else 0


def _record_blocks(layout: KVLayout, group: KVGroup, tier: TierTraits) -> int:
    """The fewest blocks that can be moved alone."""
    if group.kind is Kind.MAMBA:
        return 1
    return layout.chunk_blocks(group) * (tier.span if group.is_sparse else 1)


def first_piece(layout: KVLayout, stretch: Stretch, tier: TierTraits, most_blocks: int) -> range:
    """It ends where a record does, and where a pack does if that is not too long."""
    group, blocks = stretch.group, stretch.blocks
    unit = _record_blocks(layout, group, tier)
    if not group.is_sparse and unit * tier.pack_chunks <= most_blocks:
        unit *= tier.pack_chunks
    step = max(most_blocks // unit, 1) * unit
    return range(blocks.start, min(blocks.start - blocks.start % unit + step, blocks.stop))

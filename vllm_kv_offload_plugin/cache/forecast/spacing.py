"""Spaces a hybrid's resume points along a long prompt.

A prompt may be a document and a question, and we can't see where the document ends. A second
question resumes at the last point before that, so the points lie closest near the prompt's end.
"""

import math
from collections.abc import Sequence

from ..groups import KVLayout

# Each point is at this share of the next, so that as much of the document is reloaded.
_RATIO = 0.8
# These cover questions of up to half of the prompt.
_MOST_POINTS = 3
# Less new text than this is quick to compute, and likely a chat's next turn.
_FEWEST_TOKENS = 1024
# In a full RAM, points may add this share to the new text's attention KV.
_COST_SHARE = 0.1


def spaced_points(
    layout: KVLayout, block_frames: Sequence[int], hit: int, end: int, spare_frames: int
) -> list[int]:
    """Chunk boundaries between `hit` and `end`. Frames that nothing else needs cost nothing."""
    size = layout.chunk_tokens
    if (end - hit) * size < _FEWEST_TOKENS or hit > end / 2:
        return []
    groups = list(zip(layout.groups, block_frames, strict=True))
    attention = sum((end - hit) * size // g.block_tokens * n for g, n in groups if not g.is_sparse)
    budget, point = max(attention * _COST_SHARE, spare_frames), end
    points: list[int] = []
    while len(points) < _MOST_POINTS:
        point = min(math.ceil(point * _RATIO), point - 1)
        budget -= sum(len(g.needed_blocks(point * size)) * n for g, n in groups if g.is_sparse)
        if point <= hit or budget < 0:
            break
        points.append(point)
    return points

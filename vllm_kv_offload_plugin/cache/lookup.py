"""The longest prefix that every group can serve."""

from collections.abc import Sequence
from enum import IntEnum

from .groups import Kind, KVGroup, KVLayout


class Answer(IntEnum):
    """What a manager says of one block. Answers travel as bytes, one for each block."""

    MISS = 0
    PENDING = 1
    HIT = 2


# A request this long needs none of a drafter's blocks, so those never decide what is kept.
_ENDLESS = 1 << 62
_MISS, _HIT = bytes([Answer.MISS]), bytes([Answer.HIT])
_PENDING_AS_MISS = bytes.maketrans(bytes([Answer.PENDING]), _MISS)


def longest_ready(
    layout: KVLayout,
    answers: Sequence[bytes],
    start: int,
    limit: int,
    request_tokens: int = _ENDLESS,
) -> int:
    """Like `longest_expected`, counting only blocks that can be loaded now."""
    ready = [group_answers.translate(_PENDING_AS_MISS) for group_answers in answers]
    return longest_expected(layout, ready, start, limit, request_tokens)


def longest_expected(
    layout: KVLayout,
    answers: Sequence[bytes],
    start: int,
    limit: int,
    request_tokens: int = _ENDLESS,
) -> int:
    """The last chunk boundary up to `limit` that all groups can serve once their stores land.

    `start` is what the device holds already, and the result when RAM adds nothing to it. Both
    are in tokens. A window or state may serve one end and not a shorter one, so the groups'
    own maxima say nothing: each lowers the end in turn, until all accept the same one.
    """
    step = layout.chunk_tokens
    end = limit - limit % step
    agreed = False
    while end > start and not agreed:
        proposed = end
        for group, group_answers in zip(layout.groups, answers, strict=True):
            end = _longest_for_group(group, group_answers, start, end, step, request_tokens)
        agreed = end == proposed
    return max(end, start)


def attention_end(layout: KVLayout, answers: Sequence[bytes]) -> int:
    """The chunk up to which all groups of full attention have, or will have, every block."""
    ends = [
        len(own.partition(_MISS)[0]) * group.block_tokens // layout.chunk_tokens
        for group, own in zip(layout.groups, answers, strict=True)
        if not group.is_sparse
    ]
    return min(ends, default=_ENDLESS)


def with_attention(layout: KVLayout, answers: Sequence[bytes], chunks: int) -> list[bytes]:
    """The answers that RAM would give if it had the full attention of the first chunks."""
    return [
        own if group.is_sparse else _HIT * (n := chunks * layout.chunk_blocks(group)) + own[n:]
        for group, own in zip(layout.groups, answers, strict=True)
    ]


def _longest_for_group(
    group: KVGroup, answers: bytes, start: int, end: int, step: int, request_tokens: int
) -> int:
    size = group.block_tokens
    end = min(end, len(answers) * size // step * step)
    while end > start:
        needed = group.needed_blocks(end, request_tokens)
        gap = answers.find(Answer.MISS, max(needed.start, start // size), needed.stop)
        if gap < 0:
            break
        if group.kind is not Kind.CHUNKED_LOCAL and not group.is_drafter:
            # These kinds always need the block just below an end: skip all misses at once.
            gap = 1 + max(answers.rfind(Answer.HIT, 0, gap), answers.rfind(Answer.PENDING, 0, gap))
        end = gap * size
        end -= end % step
    return end

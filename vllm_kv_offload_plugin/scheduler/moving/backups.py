"""Chooses what is written to the tiers: a prompt once it is computed, and then its answer."""

import time
from collections.abc import Iterable, Sequence

from ...cache.authors import names_of
from ...cache.context import Purpose
from ...cache.lookup import Answer, attention_end, longest_expected, with_attention
from ...cache.ram import Ram
from ...tiering.request import Owner, Stretch
from ...tiering.writes import Writer
from ..requests import Tracked
from .stretches import Stretches
from .transfers import Transfers


class Backups:
    def __init__(
        self, ram: Ram, stretches: Stretches, transfers: Transfers, writers: Sequence[Writer]
    ) -> None:
        self._ram, self._stretches, self._transfers = ram, stretches, transfers
        self._writers = writers

    def add(
        self, tracked: Tracked, end: int, points: Iterable[int], has_blocks: bool = True
    ) -> None:
        """What is new of the first `end` chunks, and the resume points among `points`.

        Even if all of it has hit: the tiers may lack it, and must learn of its use.
        """
        # The answer gets the prompt's time, or it would outlive its own prefix.
        start, used_ns = tracked.backed_up or (0, time.time_ns())
        if end <= start:
            return
        tracked.backed_up = end, used_ns
        ram, owner, size = self._ram, tracked.owner(), self._ram.layout.chunk_tokens
        answers = ram.answers(owner.keys, owner.context, Purpose.TIER_WRITE)
        stretches = self._stretches.attention(tracked, start, end)
        # A session's blocks may be rewritten under a write that waits.
        has_blocks &= not tracked.request.resumable
        if not has_blocks:
            stretches = [stretch._replace(on_device=()) for stretch in stretches]
        if ram.layout.is_hybrid:
            found = {p: self._at(tracked, p, answers, has_blocks) for p in points if p > start}
            if found.get(end) == []:  # vLLM has freed it, but RAM may have an earlier one.
                resumable = with_attention(ram.layout, answers, end)
                point = longest_expected(ram.layout, resumable, start * size, end * size) // size
                found[point] = self._at(tracked, point, answers, False) if point > start else []
            stretches += [stretch for own in found.values() for stretch in own]
        # What has hit was computed before, so a tier probably has it.
        hit = min((tracked.hit_tokens or 0) // size, end)
        asks = hit > max(start, attention_end(ram.layout, answers))
        for writer in self._writers:
            own = [_whole_records(s, writer, ram) for s in stretches]
            self._transfers.write(owner, [s for s in own if s.blocks], writer, used_ns, asks)

    def renew(self, owner: Owner, chunks: int) -> None:
        """Mark a prefix in RAM as used, and write it again to a tier that has lost it."""
        layout = self._ram.layout
        needed = [(g, g.needed_blocks(chunks * layout.chunk_tokens)) for g in layout.groups]
        stretches = [Stretch(group, own, (), own) for group, own in needed if own]
        for writer in self._writers:
            self._transfers.write(owner, stretches, writer, time.time_ns(), asks=False)

    def writes_in_flight(self, name: bytes) -> int:
        """Of an erased tenant or salt."""
        authors = (each for w in self._writers for each in w.authors_in_flight.values())
        return sum(name in names_of(author) for author in authors)

    def _at(
        self, tracked: Tracked, point: int, answers: Sequence[bytes], has_blocks: bool
    ) -> list[Stretch]:
        """Its windows and states. There are none unless RAM or the device has each of them."""
        found = []
        for stretch in self._stretches.at_point(tracked, point):
            group, blocks = stretch.group, stretch.blocks
            stretch = stretch if has_blocks else stretch._replace(on_device=())
            own = answers[group.index][blocks.start : blocks.stop].ljust(len(blocks), b"\0")
            count = max(len(own) - own.rfind(Answer.MISS) - 1, len(stretch.on_device))
            if count < len(blocks) and not group.is_drafter:
                return []
            found.append(stretch.part(blocks[len(blocks) - count :]))
        return found


def _whole_records(stretch: Stretch, writer: Writer, ram: Ram) -> Stretch:
    """The device has had only the last part of a drafter's window."""
    start, blocks = stretch.blocks.start, writer.tier.traits.span
    if not stretch.group.is_drafter or start == stretch.extent.start:
        return stretch
    blocks *= ram.layout.chunk_blocks(stretch.group)
    return stretch.part(range(start + -start % blocks, stretch.blocks.stop))

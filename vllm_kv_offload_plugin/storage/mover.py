"""Moves blocks between one worker's pool and a tier, as sealed records."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from .format import record
from .format.catalog import Catalog, Entry
from .tier import Buffer, Record, Tier
from .work import Part, Progress

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 256


class Mover:
    def __init__(
        self,
        pool: Buffer,
        frame_bytes: int,
        block_frames: Sequence[int],
        places: Sequence[Sequence[range]],
    ) -> None:
        """`places` has, for each group, the stretches of a block's bytes that records hold."""
        self._pool = pool
        self._frame_bytes = frame_bytes
        self._block_frames = block_frames
        self._stretches = [list(_within_frames(group, frame_bytes)) for group in places]
        self.block_bytes = [sum(map(len, group)) for group in places]

    def read(
        self,
        tier: Tier,
        catalog: Catalog,
        part: Part,
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> None:
        """Stops at the first record that is missing or bad."""
        entries = catalog.entries(part.group, part.extent, part.blocks)
        for batch in self._batches((part, entry) for entry in entries):
            if not go_on():
                return
            records = [Record(e.key, record.blank(self._payload(part, e))) for _, e in batch]
            sizes = tier.read(records)
            progress.size += sum(r.size for r, n in zip(records, sizes, strict=True) if n)
            intact = [
                size is not None and record.is_intact(r.key, r.buffers, size)
                for r, size in zip(records, sizes, strict=True)
            ]
            good = [*intact, False].index(False)
            if good:
                end = min(batch[good - 1][1].blocks.stop, part.blocks.stop)
                progress.blocks = end - part.blocks.start
            checked = zip(records, sizes, intact, strict=True)
            bad = [r.key for r, size, ok in checked if size is not None and not ok]
            progress.bad_records += len(bad)
            if bad and tier.settings.writes:
                tier.delete(bad)
            if good < len(batch):
                return

    def write(
        self,
        tier: Tier,
        catalog: Catalog,
        parts: Sequence[Part],
        used_ns: int,
        progress: Progress,
        go_on: Callable[[], bool],
    ) -> None:
        """Write the records that the tier lacks, and refresh the others."""

        def stamp(entry: Entry) -> int:
            # A microsecond older for each chunk, so that tails are evicted before their prefixes.
            return used_ns - 1000 * (entry.blocks.stop // catalog.chunk_blocks(entry.group))

        by_key = {
            entry.key: (part, entry)
            for part in parts
            for entry in catalog.entries(part.group, part.extent, part.blocks)
        }
        wanted = sorted(by_key.values(), key=lambda item: -stamp(item[1]))
        missing: list[tuple[Part, Entry]] = []
        for first in range(0, len(wanted), _BATCH_RECORDS):
            if not go_on():
                progress.dropped_records = len(missing) + len(wanted) - first
                return
            batch = wanted[first : first + _BATCH_RECORDS]
            present = tier.refresh([Record(entry.key, (), stamp(entry)) for _, entry in batch])
            missing += [item for item, there in zip(batch, present, strict=True) if not there]
        progress.dropped_records = len(missing)
        for batch in self._batches(missing):
            if not go_on():
                return
            records = [
                Record(e.key, record.seal(e.key, self._payload(part, e)), stamp(e))
                for part, e in batch
            ]
            written = tier.write(records)
            progress.size += sum(r.size for r in records[:written])
            progress.dropped_records -= written
            if written < len(records):
                return

    def _batches(self, items: Iterable[tuple[Part, Entry]]) -> Iterator[list[tuple[Part, Entry]]]:
        batch, size = [], 0
        for item in items:
            batch.append(item)
            size += len(item[1].blocks) * self.block_bytes[item[1].group]
            if size >= _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _payload(self, part: Part, entry: Entry) -> list[Buffer]:
        """The record's bytes in the pool, without any padding.

        Blocks of the record that lie outside the part get scratch memory.
        """
        size, count = self.block_bytes[part.group], self._block_frames[part.group]
        start = max(entry.blocks.start, part.blocks.start)
        stop = min(entry.blocks.stop, part.blocks.stop)
        spans: list[list[int]] = []
        for first in range(
            (start - part.blocks.start) * count, (stop - part.blocks.start) * count, count
        ):
            for frame, within, length in self._stretches[part.group]:
                offset = part.frames[first + frame] * self._frame_bytes + within
                if spans and spans[-1][1] == offset:
                    spans[-1][1] += length
                else:
                    spans.append([offset, offset + length])
        buffers = [self._pool[begin:end] for begin, end in spans]
        if before := start - entry.blocks.start:
            buffers.insert(0, np.empty(before * size, dtype=np.uint8))
        if after := entry.blocks.stop - stop:
            buffers.append(np.empty(after * size, dtype=np.uint8))
        return buffers


def _within_frames(places: Iterable[range], frame_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Cuts stretches of a block where its frames end: (frame, offset in it, length)."""
    for place in places:
        start = place.start
        while start < place.stop:
            frame, offset = divmod(start, frame_bytes)
            length = min(place.stop - start, frame_bytes - offset)
            yield frame, offset, length
            start += length

"""Moves records of format version 1: windows and states, and the attention KV of older engines."""

from collections.abc import Iterable, Iterator, Sequence

from ..format import record
from ..format.catalog import Entry
from ..tier import Record
from ..work import Part, in_batches
from .mover import stamp
from .probe import PlainProbe

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 256


class PlainRecords(PlainProbe):
    def read(self, part: Part) -> None:
        """Goes on from `progress.blocks`, and stops at the first record that is missing or bad."""
        progress = self.progress
        wanted = part.blocks[progress.blocks :]
        entries = self.catalog.entries(part.group, part.extent, wanted) if wanted else ()
        for batch in self._batches((part, entry) for entry in entries):
            if not self.go_on():
                return
            # A record that fails must not spoil the blocks of it that are verified already.
            rest = self.pool.rest_of(part, progress.blocks)
            records = [
                Record(e.key, record.blank(self.pool.to_fill(rest, e.blocks))) for _, e in batch
            ]
            sizes = self.tier.read(records)
            progress.size += sum(r.size for r, n in zip(records, sizes, strict=True) if n)
            is_unbroken = True
            for (_, entry), read, size in zip(batch, records, sizes, strict=True):
                if size is None or not record.is_intact(read.key, read.buffers, size):
                    is_unbroken = False
                    if size is not None:
                        self._discard_bad(read.key)
                elif is_unbroken:
                    self.pool.keep(rest, entry.blocks, read.buffers)
                    progress.blocks = min(entry.blocks.stop, part.blocks.stop) - part.blocks.start
            if not is_unbroken:
                return

    def write(self, parts: Sequence[Part], used_ns: int, most_bytes: float) -> None:
        """Write the records that the tier lacks, and refresh the others."""
        progress, catalog = self.progress, self.catalog

        def stamp_of(entry: Entry) -> int:
            return stamp(used_ns, entry.blocks.stop // catalog.chunk_blocks(entry.group))

        by_key = {
            entry.key: (part, entry)
            for part in parts
            for entry in catalog.entries(part.group, part.extent, part.blocks)
        }
        wanted = sorted(by_key.values(), key=lambda item: -stamp_of(item[1]))
        missing: list[tuple[Part, Entry]] = []
        progress.dropped_records += len(wanted)
        for first in range(0, len(wanted), _BATCH_RECORDS):
            if not self.go_on():
                return
            batch = wanted[first : first + _BATCH_RECORDS]
            present = self.tier.refresh([Record(e.key, (), stamp_of(e)) for _, e in batch])
            progress.dropped_records -= sum(present)
            missing += [item for item, there in zip(batch, present, strict=True) if not there]
        # Part of a window is of no use.
        if progress.size + sum(self._size(entry) for _, entry in missing) > most_bytes:
            return
        for batch in self._batches(missing):
            if not self.go_on():
                return
            records = [
                Record(e.key, record.seal(e.key, self.pool.of(part, e.blocks)), stamp_of(e))
                for part, e in batch
            ]
            written = self.tier.write(records)
            progress.size += sum(r.size for r in records[:written])
            progress.dropped_records -= written
            if written < len(records):
                return

    def _size(self, entry: Entry) -> int:
        return len(entry.blocks) * self.pool.block_bytes[entry.group] + record.TRAILER_BYTES

    def _batches(self, items: Iterable[tuple[Part, Entry]]) -> Iterator[list[tuple[Part, Entry]]]:
        return in_batches(items, _BATCH_RECORDS, lambda item: self._size(item[1]), _BATCH_BYTES)

"""Moves the KV of full attention as packs, which are records of format version 2."""

from ..format import index
from ..format.pack import Pack
from ..format.record import TRAILER_BYTES
from ..tier import Record, page_aligned
from ..work import Part
from .chains import Chains, Link
from .mover import stamp


class Packs(Chains):
    def _pack(self, group: int, link: Link) -> Pack:
        chunk_bytes = self.catalog.chunk_blocks(group) * self.pool.block_bytes[group]
        return Pack(link.key, chunk_bytes, len(link.chunks))

    def _index_keys(self, group: int, link: Link) -> list[bytes]:
        has_index = self.catalog.pack_chunks > 1
        return [self.catalog.index_key(group, link.chunks.start)] if has_index else []

    def read(self, part: Part) -> None:
        """Goes on from `progress.blocks`, and stops at the first chunk that is missing or bad."""
        group, size = part.group, self.catalog.chunk_blocks(part.group)
        start = (part.blocks.start + self.progress.blocks) // size
        for chunks in self.cut(start, -(-part.blocks.stop // size)):
            if not self.go_on():
                return
            whole = self.full_pack(group, chunks.start)
            end = self._read_pack(part, whole, chunks.stop) if whole else None
            if end is None and self.catalog.pack_chunks > 1:
                for link in self.chain(group, chunks):
                    end = self._read_pack(part, link, chunks.stop)
                    if end != min(link.end, chunks.stop):
                        return
            if end != chunks.stop:
                return

    def _read_pack(self, part: Part, link: Link, stop: int) -> int | None:
        """Returns the chunk up to which it is verified, or None if the tier lacks it."""
        progress, size = self.progress, self.catalog.chunk_blocks(part.group)
        pack, start, stop = self._pack(part.group, link), link.chunks.start, min(link.end, stop)
        head, rest = page_aligned(pack.head_bytes), self.pool.rest_of(part, progress.blocks)
        blocks = range(start * size, stop * size)
        payload = self.pool.to_fill(rest, blocks)
        record = Record(link.key, [head, *payload])
        if not self.tier.read_start(record, pack.size):
            return None
        progress.size += record.size
        end = start + pack.intact_chunks(head, payload)
        self.pool.keep(rest, blocks[: (end - start) * size], payload)
        verified = min(end * size, part.blocks.stop) - part.blocks.start
        progress.blocks = max(progress.blocks, verified)
        if end < stop:
            self._discard_bad(link.key)
        return end

    def write(self, part: Part, used_ns: int, most_bytes: float) -> bool:
        """Write the chunks that the tier lacks, and refresh the others. Returns if it has all."""
        group, size = part.group, self.catalog.chunk_blocks(part.group)
        cuts = list(self.cut(part.blocks.start // size, part.blocks.stop // size))
        wholes = [link for chunks in cuts if (link := self.full_pack(group, chunks.start))]
        present = self._refresh(group, wholes, used_ns)
        for number, chunks in enumerate(cuts):
            if number < len(wholes) and present[number]:
                continue
            if not (self.go_on() and self._write_chain(part, chunks, used_ns, most_bytes)):
                self.progress.dropped_records += len(cuts) - number
                self.progress.first_missing = min(self.progress.first_missing, chunks.start)
                return False
        return True

    def _refresh(self, group: int, links: list[Link], used_ns: int) -> list[bool]:
        """Whether each pack is there, with its index."""
        records = [
            Record(key, (), stamp(used_ns, link.chunks.start))
            for link in links
            for key in (link.key, *self._index_keys(group, link))
        ]
        found = self.tier.refresh(records) if links else []
        step = len(found) // len(links) if links else 1
        return [all(found[first : first + step]) for first in range(0, len(found), step)]

    def _write_chain(self, part: Part, chunks: range, used_ns: int, most_bytes: float) -> bool:
        group, position = part.group, chunks.start
        if self.catalog.pack_chunks == 1:
            return self._write_pack(part, chunks, used_ns, most_bytes) is not None
        links = list(self.chain(group, chunks))
        for link, is_present in zip(links, self._refresh(group, links, used_ns), strict=True):
            if not is_present:
                self.tier.delete(self._index_keys(group, link))
                break
            position = link.end
        while position < chunks.stop:
            own = self._write_pack(part, range(position, chunks.stop), used_ns, most_bytes)
            found = own and self._link_up(group, own, used_ns)
            if not found:
                return False
            position = found.end
        return True

    def _write_pack(self, part: Part, chunks: range, used_ns: int, most: float) -> Link | None:
        """As many of the first chunks as fit, give or take a half."""
        size = self.catalog.chunk_blocks(part.group)
        most -= index.size(self.catalog.pack_chunks) + TRAILER_BYTES
        while chunks:
            link = self.own_link(part.group, chunks)
            pack = self._pack(part.group, link)
            if self.progress.size + pack.size <= most:
                payload = self.pool.of(part, range(chunks.start * size, chunks.stop * size))
                buffers = [pack.head(payload), *payload]
                if self.tier.write([Record(link.key, buffers, stamp(used_ns, chunks.start))]):
                    self.progress.size += pack.size
                    return link
            chunks = chunks[: len(chunks) // 2]
        return None

    def _link_up(self, group: int, own: Link, used_ns: int) -> Link | None:
        """Publish a new pack's index. If another writer's came first, return that one's pack."""
        catalog, start = self.catalog, own.chunks.start
        key = catalog.index_key(group, start)
        if not self.tier.contains([key])[0]:
            buffers = index.seal(key, catalog.ids(own.chunks), catalog.pack_chunks)
            record = Record(key, buffers, stamp(used_ns, start))
            self.progress.size += record.size * self.tier.write([record])
        found = self.link_at(group, start)
        if found is None or found.key != own.key:
            self.tier.delete([own.key])
        return found

    def forget(self, group: int) -> None:
        cuts = self.cut(0, self.catalog.chunks)
        links = [link for chunks in cuts for link in self.chain(group, chunks)]
        if keys := [key for link in links for key in (link.key, *self._index_keys(group, link))]:
            self.tier.delete(keys)

"""Decides under which names a worker writes its KV to the tiers, and which others it reads."""

import hashlib
from collections.abc import Sequence

from ..storage.access import RecordLayout
from ..storage.format.catalog import Namespace
from ..storage.records.pool_bytes import PoolBytes
from .ranks import Peers

Fingerprints = Sequence[Namespace | None]
"""What each worker makes of its own weights, by rank. None if it can't read them."""


class Naming:
    """Any rank's KV depends on the weights of all ranks, so its names cover them all."""

    def __init__(
        self,
        own: Namespace | None,
        peers: Peers,
        pool: PoolBytes | None,
        chunk_bytes: int,
        canonical: RecordLayout | None,
    ) -> None:
        """Every worker makes one at the same time. `canonical` is for the weights at start."""
        self.rank = peers.rank
        self._pool, self._chunk_bytes, self._canonical = pool, chunk_bytes, canonical
        self.at_start: Fingerprints = peers.gather(own)
        self._replicas: Sequence[Fingerprints] = peers.gather_experts(self.at_start)

    def first_layouts(self) -> list[RecordLayout]:
        """The first is written. None at all means that no tier may be used."""
        return self._layouts([own for replica in self._replicas for own in replica], self.at_start)

    def layouts_for(self, fingerprints: Fingerprints) -> list[RecordLayout]:
        if list(fingerprints) == list(self.at_start):
            return self.first_layouts()
        return self._layouts(fingerprints, fingerprints)

    def _layouts(self, everyone: Fingerprints, replica: Fingerprints) -> list[RecordLayout]:
        own, known = replica[self.rank], list(filter(None, everyone))
        if own is None or self._pool is None or len(known) < len(everyone):
            return []
        is_as_at_start = list(replica) == list(self.at_start)
        layouts = [self._canonical] if self._canonical and is_as_at_start else []
        alone = RecordLayout([(own, self._pool)], self._chunk_bytes)
        if len(known) == 1:
            return [*layouts, alone]
        shard = hashlib.sha256(b"%d " % self.rank + b"".join(n.shard for n in known)).digest()
        layouts.append(RecordLayout([(own._replace(shard=shard), self._pool)], self._chunk_bytes))
        # Version 1 named a rank's records by that rank's weights alone.
        return [*layouts, alone._replace(is_of_version_1=True)] if is_as_at_start else layouts

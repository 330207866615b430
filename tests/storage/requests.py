"""A request's attention KV, as a worker moves it to a tier and back."""

import hashlib
import math
import time
from itertools import accumulate

import numpy as np

from vllm_kv_offload_plugin import Tier, TierSettings
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.storage.access import RecordLayout, Store, TierAccess
from vllm_kv_offload_plugin.storage.format.catalog import Catalog, Namespace
from vllm_kv_offload_plugin.storage.format.labels import label_keys
from vllm_kv_offload_plugin.storage.records.plain import PlainRecords
from vllm_kv_offload_plugin.storage.records.pool_bytes import PoolBytes
from vllm_kv_offload_plugin.storage.tier import Record, page_aligned
from vllm_kv_offload_plugin.storage.work import Part, Progress, Search

LAYOUT = KVLayout((KVGroup(0, Kind.FULL, 16),), 16)
NAMESPACE = Namespace(b"m" * 32, b"s" * 32)


class DictTier(Tier):
    """Has only what the first release asked of a tier."""

    def __init__(self, pack_bytes=None, **settings):
        super().__init__(TierSettings(type="dict", **settings))
        self.values = {}
        self.pack_bytes = pack_bytes or self.pack_bytes

    def contains(self, keys):
        return [key in self.values for key in keys]

    def read(self, records):
        return [r.fill(self.values[r.key]) if r.key in self.values else None for r in records]

    def write(self, records):
        self.values.update((record.key, record.to_bytes()) for record in records)
        return len(records)

    def delete(self, keys):
        for key in keys:
            self.values.pop(key, None)


class Prompt:
    """Each item of `text` is a chunk, whose key and bytes follow from all that precede it."""

    def __init__(self, tier, text, chunk_bytes=4096, scattered=False, label="", author=b""):
        self.tier, self.size, self.chunks = tier, chunk_bytes, len(text)
        self.store, self.namespace = Store(tier, LAYOUT), NAMESPACE._replace(label=label)
        keys = accumulate(text, _hash, initial=b"")
        self.keys = Keys(list(keys)[1:])
        self.kv = np.tile(
            np.frombuffer(self.keys.packed, np.uint8).reshape(-1, 32), chunk_bytes // 32
        )
        self.frames = list(range(self.chunks))[:: -1 if scattered else 1]
        self.progress, self.author = Progress(), author

    def _in_pool(self, pool):
        return PoolBytes(pool.ravel(), self.size, [1], [[range(self.size)]])

    def _access(self, pool):
        self.progress = Progress()
        layout = RecordLayout([(self.namespace, self._in_pool(pool))], self.size)
        return TierAccess(self.store, [layout], self.keys, self.progress, lambda: True, self.author)

    def _pool(self):
        return page_aligned(self.kv.size).reshape(self.kv.shape)

    def _filled(self):
        pool = self._pool()
        pool[self.frames] = self.kv
        return pool

    def _part(self, start, stop):
        stop = self.chunks if stop is None else stop
        return Part(0, range(start, stop), self.frames[start:stop], range(stop))

    def write(self, start=0, stop=None, used_ns=None, most_bytes=math.inf):
        """Returns the bytes written."""
        parts = [self._part(start, stop)]
        self._access(self._filled()).write(parts, used_ns or time.time_ns(), most_bytes)
        return self.progress.size

    def write_version_1(self, stop=None):
        catalog = Catalog(LAYOUT, self.tier, self.size, NAMESPACE, self.keys)
        in_pool = self._in_pool(self._filled())
        records = PlainRecords(self.tier, catalog, in_pool, Progress(), lambda: True)
        records.write([self._part(0, stop)], time.time_ns(), math.inf)
        label = label_keys(NAMESPACE.model)[0]
        self.tier.write([Record(label, [page_aligned(512)], time.time_ns())])

    def probe(self, start=0):
        search = Search(self.chunks, start, range(1, self.chunks + 1), 16 * self.chunks)
        return self._access(self._pool()).probe(search).dense_end

    def read(self, start=0, stop=None):
        """Returns the chunk up to which it has arrived, having checked the bytes."""
        pool = self._pool()
        self._access(pool).read(self._part(start, stop))
        end = start + self.progress.blocks
        assert np.array_equal(pool[self.frames[start:end]], self.kv[start:end])
        return end

    def hit(self, start=0):
        end = self.probe(start)
        return self.read(start, end) if end > start else start


def _hash(key, item):
    return hashlib.sha256(key + str(item).encode()).digest()

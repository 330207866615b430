"""Serves requests from a `HostCache` as the scheduler half would, with copies that end at once."""

import hashlib

from vllm_kv_offload_plugin.cache.context import ReqContext
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.host_cache import HostCache
from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.cache.lookup import longest_ready
from vllm_kv_offload_plugin.cache.manager import OffloadingManager
from vllm_kv_offload_plugin.cache.policies import POLICIES


def keys_of(chunks):
    """Each item, such as a letter, is a chunk of one token."""
    keys, key = [], b""
    for chunk in chunks:
        key = hashlib.blake2b(key + repr(chunk).encode(), digest_size=8).digest()
        keys.append(key)
    return Keys(keys)


class Driver:
    def __init__(self, frames, kinds=(Kind.FULL,), block_frames=None, policy="lru", **options):
        groups = tuple(KVGroup(index, kind, 1, 3) for index, kind in enumerate(kinds))
        self.layout = KVLayout(groups, 1)
        block_frames = block_frames or [1] * len(groups)
        self.cache = HostCache(self.layout, block_frames, frames, POLICIES[policy], **options)
        self.managers = [OffloadingManager(group, self.cache) for group in groups]

    def hit(self, chunks):
        keys, context = keys_of(chunks), ReqContext("lookup")
        answers = [manager.lookup(keys, context) for manager in self.managers]
        return longest_ready(self.layout, answers, 0, len(keys))

    def start(self, chunks, context=None):
        """Returns the request's context, and its stores in flight."""
        keys, context = keys_of(chunks), context or ReqContext("request")
        sighting = [manager.touch(keys, context) for manager in self.managers][0]  # noqa: RUF015
        end = min(len(keys), sighting.admitted)
        stores = []
        for point in sorted({min(sighting.fork, end), end} - {0}):
            for manager in self.managers:
                stores += manager.prepare_store(keys, manager.group.needed_blocks(point), context)
        return context, stores

    def complete(self, context, stores):
        for slots in stores:
            self.managers[slots.group].complete_store(slots, context, written=len(slots.blocks))

    def finish(self, context):
        for manager in self.managers:
            manager.request_finished(context)

    def serve(self, chunks):
        hit = self.hit(chunks)
        context, stores = self.start(chunks)
        self.complete(context, stores)
        self.finish(context)
        return hit

"""A small cache, whose prompts are strings or lists."""

from vllm_kv_offload_plugin.cache.context import ReqContext
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.host_cache import HostCache
from vllm_kv_offload_plugin.cache.policies import POLICIES
from vllm_kv_offload_plugin.testing.policies import keys_of
from vllm_kv_offload_plugin.testing.replay import Replay


class Driver(Replay):
    def __init__(self, frames, kinds=(Kind.FULL,), block_frames=None, policy="lru", **options):
        groups = tuple(KVGroup(index, kind, 1, 3) for index, kind in enumerate(kinds))
        block_frames = block_frames or [1] * len(groups)
        super().__init__(
            HostCache(KVLayout(groups, 1), block_frames, frames, POLICIES[policy], **options)
        )

    def peek(self, chunks):
        return self.hit(keys_of(chunks), ReqContext("lookup"))

    def begin(self, chunks, context=None):
        """Returns the request's context, and its stores in flight."""
        context = context or ReqContext("request")
        return context, self.start(keys_of(chunks), context)

    def ask(self, chunks, after_s=1.0, **context):
        context = ReqContext("request", prompt_tokens=len(chunks), **context)
        return self.serve(keys_of(chunks), context, self.cache.now + after_s)

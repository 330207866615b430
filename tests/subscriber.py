"""A router's view of the cache, from KV events alone."""

from collections import Counter, defaultdict

from vllm.distributed.kv_events import BlockRemoved, BlockStored


class Subscriber:
    def __init__(self):
        self.events = []
        self.blocks = defaultdict(Counter)
        """For each medium: how often each (group, hash) is announced."""
        self._chunk_ends = set()

    def publish(self, batch):
        for event in batch.events:
            if isinstance(event, BlockStored | BlockRemoved) and event.medium != "GPU":
                self.events.append(event)
                self._apply(event)

    def _apply(self, event):
        blocks = [(event.group_idx, block_hash) for block_hash in event.block_hashes]
        view = self.blocks[event.medium]
        if isinstance(event, BlockStored):
            view.update(blocks)
            self._chunk_ends.add(blocks[-1])
        else:
            assert all(view[block] for block in blocks), "a removal of what was never stored"
            view -= Counter(blocks)

    def chunks(self, medium):
        view = self.blocks[medium]
        assert medium != "CPU" or set(view.values()) <= {1}, "a chunk was announced twice"
        return view.keys() & self._chunk_ends

    def shutdown(self):
        pass

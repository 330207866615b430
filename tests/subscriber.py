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
        """Chunks that part in the middle share their first blocks, but never their last."""
        ends = self.blocks[medium].keys() & self._chunk_ends
        assert all(self.blocks[medium][end] == 1 for end in ends), "a chunk was announced twice"
        return ends

    def shutdown(self):
        pass

"""The rules by which llm-d's and Dynamo's indexers take KV events, as read in their sources."""

from collections import Counter

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved

_FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")


class _Indexer:
    """Keys a block by its content and its parent's key. The engine's hash only names it."""

    def __init__(self, block_tokens):
        self.size = block_tokens
        self.keys = {}
        self.entries = Counter()

    def publish(self, batch):
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self.keys.clear()
                self.entries.clear()
            elif self.takes(event):
                (self._remove if isinstance(event, BlockRemoved) else self._store)(event)

    def _store(self, event):
        parent = event.parent_block_hash
        is_described = event.block_size == self.size and event.token_ids
        if not is_described or (parent is not None and parent not in self.keys):
            return
        assert len(event.token_ids) == self.size * len(event.block_hashes)
        keys = self._chain(self.keys.get(parent), event.token_ids, event.extra_keys)
        for block_hash, key in zip(event.block_hashes, keys, strict=True):
            self.keys[block_hash] = key
            self.add((event.medium, key))

    def _remove(self, event):
        for block_hash in filter(self.keys.__contains__, event.block_hashes):
            key = self.keys[block_hash]
            self.entries -= Counter([(event.medium, key)])
            if not self._media(key):
                del self.keys[block_hash]

    def _chain(self, key, tokens, extra_keys):
        for number in range(len(tokens) // self.size):
            block = tuple(tokens[number * self.size : (number + 1) * self.size])
            yield (key := hash((key, block, extra_keys[number] if extra_keys else None)))

    def _media(self, key):
        return {medium for medium in ("GPU", "CPU", "STORAGE") if self.entries[medium, key]}

    def overlap(self, tokens, media=("GPU", "CPU", "STORAGE"), extra_keys=None):
        """How many of the first tokens it believes those media to hold."""
        held = [bool(self._media(key) & {*media}) for key in self._chain(None, tokens, extra_keys)]
        return [*held, False].index(False) * self.size

    def shutdown(self):
        pass


class LlmD(_Indexer):
    def takes(self, event):
        return getattr(event, "kv_cache_spec_kind", None) in _FULL_ATTENTION

    def add(self, entry):
        self.entries[entry] += 1


class Dynamo(_Indexer):
    def takes(self, event):
        """In a tier, it does not even tell a window's blocks from others."""
        kind = None if event.medium == "STORAGE" else getattr(event, "kv_cache_spec_kind", None)
        return event.locality != "REMOTE" and kind in _FULL_ATTENTION

    def add(self, entry):
        self.entries[entry] = 1

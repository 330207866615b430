"""How the cache's time, memory and pauses grow with its size. No engine fills it fast enough."""

import gc
import multiprocessing
import random
import time
from pathlib import Path

import psutil

from vllm_kv_offload_plugin.cache.context import ReqContext
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.host_cache import HostCache
from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.cache.policies import HazardPolicy
from vllm_kv_offload_plugin.testing.replay import Replay

from .report import print_ratios, take_turns

_BLOCK_TOKENS = 16
_KEY_BYTES = 32
_TURN_BLOCKS = 64
_REQUESTS_A_ROUND = 2000
_SIZES = (100_000, 1_000_000)


class Chats:
    """Each request adds 1,024 tokens. Half of them go on with an earlier chat."""

    def __init__(self, blocks: int) -> None:
        layout = KVLayout((KVGroup(0, Kind.FULL, _BLOCK_TOKENS),), _BLOCK_TOKENS)
        self.replay = Replay(HostCache(layout, [1], blocks, HazardPolicy, history_chunks=64_000))
        self._rng = random.Random(0)
        self._open = [b""] * 500
        self._now = 0.0
        self.longest_us = 0.0

    def serve(self, requests: int) -> float:
        """Returns the CPU microseconds for each."""
        rng, total = self._rng, 0.0
        for _ in range(requests):
            chat = rng.randrange(len(self._open))
            said = self._open[chat] * (rng.random() < 0.5)
            said = self._open[chat] = said + rng.randbytes(_TURN_BLOCKS * _KEY_BYTES)
            keys = Keys.from_packed(said, _KEY_BYTES)
            context = ReqContext("", prompt_tokens=len(keys) * _BLOCK_TOKENS)
            self._now += rng.expovariate(20)
            started = time.thread_time()
            self.replay.serve(keys, context, self._now)
            elapsed = (time.thread_time() - started) * 1e6
            total, self.longest_us = total + elapsed, max(self.longest_us, elapsed)
        return total / requests


def _full_collection_ms() -> float:
    started = time.thread_time()
    gc.collect()
    return (time.thread_time() - started) * 1000


_chats: Chats


def _fill(blocks: int) -> float:
    """Until the history is full too. Returns the bytes that the cache takes for each block."""
    global _chats
    gc.collect()
    gc.freeze()  # As vLLM does once it has started.
    before = psutil.Process().memory_info().rss
    _chats = Chats(blocks)
    index, known = _chats.replay.cache.index, -1
    while index.known_chunks > 1.01 * known:
        known = index.known_chunks
        _chats.serve(blocks // _TURN_BLOCKS)
    return (psutil.Process().memory_info().rss - before) / blocks


def _round() -> tuple[float, float, float]:
    """The longest request counts from the start, so it includes the tables' growth."""
    return _chats.serve(_REQUESTS_A_ROUND), _chats.longest_us / 1000, _full_collection_ms()


def run(folder: Path) -> None:
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as small, context.Pool(1) as large:
        pools = {f"{n:,} blocks": pool for n, pool in zip(_SIZES, (small, large), strict=True)}
        memory = {
            name: [pools[name].apply(_fill, (n,))] for name, n in zip(pools, _SIZES, strict=True)
        }
        rounds = take_turns({n: lambda p=pool: p.apply(_round) for n, pool in pools.items()}, 7)

    def column(index: int) -> dict[str, list[float]]:
        return {name: [row[index] for row in rows] for name, rows in rounds.items()}

    print_ratios("Cache, each request of 64 new blocks", "µs", column(0))
    print_ratios("Cache, memory for each block, history included", "B", memory)
    print_ratios("Cache, longest request", "ms", {n: [max(v)] for n, v in column(1).items()})
    print_ratios("Cache, a full garbage collection", "ms", column(2))

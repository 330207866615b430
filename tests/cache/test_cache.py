import gc
import random
import sys
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kv_offload_plugin.cache.context import ReqContext
from vllm_kv_offload_plugin.cache.groups import Kind
from vllm_kv_offload_plugin.cache.policies import POLICIES

from .driver import Driver, keys_of
from .invariants import (
    check_cache,
    check_idle_cache,
    runs_of,
    stored_frames,
    unresumable_runs,
)

HYBRIDS = [(Kind.FULL, Kind.MAMBA), (Kind.SLIDING_WINDOW, Kind.FULL)]
every_policy = pytest.mark.parametrize("policy", POLICIES)
prompts = st.lists(st.text("ab", min_size=1, max_size=9), max_size=25)


@given(prompts, st.integers(1, 20))
def test_lru_equals_a_list_of_single_chunks(requests, capacity):
    driver, resident = Driver(capacity), OrderedDict()
    for text in requests:
        prefixes = [text[: n + 1] for n in range(len(text))]
        assert driver.ask(text) == sum(prefix in resident for prefix in prefixes)
        for prefix in reversed(prefixes):
            resident[prefix] = resident.pop(prefix, None)
        while len(resident) > capacity:
            resident.popitem(last=False)
        check_idle_cache(driver.cache)


@given(prompts, st.text("ab", max_size=12))
def test_keys_are_the_same_whatever_the_tree_knows_of_them(requests, text):
    driver = Driver(10, history_chunks=20)
    for earlier in requests:
        driver.ask(earlier)
    hashes = list(keys_of(text))
    assert list(driver.ram.history.keys_of(hashes)) == hashes


@every_policy
@pytest.mark.parametrize("kinds", [*HYBRIDS, (Kind.MAMBA,)])
@given(prompts, st.integers(8, 40))
def test_hybrid_keeps_nothing_that_cannot_be_resumed(policy, kinds, requests, frames):
    driver = Driver(frames, kinds, [2, 3][: len(kinds)], policy, history_chunks=10)
    for text in requests:
        driver.ask(text)
        check_idle_cache(driver.cache)
        assert not unresumable_runs(driver.cache)


@every_policy
def test_what_is_in_use_is_never_evicted(policy):
    driver = Driver(6, policy=policy)
    driver.ask("abc")
    reader, (manager,) = ReqContext("reader"), driver.managers
    loading = manager.prepare_load(keys_of("abc"), range(3), reader)
    manager.request_finished(reader)
    writer, storing = driver.begin("de")
    driver.finish(writer)
    driver.ask("xyz")
    assert [driver.peek(text) for text in ("abc", "de", "xyz")] == [3, 0, 1]
    driver.complete(storing)
    manager.complete_load(loading, reader)
    assert driver.peek("de") == 2
    check_idle_cache(driver.cache)


@pytest.mark.parametrize(("policy", "hit"), [("lru", 0), ("arc", 4)])
def test_arc_keeps_a_reused_prefix_through_a_scan(policy, hit):
    driver = Driver(10, policy=policy)
    driver.ask("warm")
    driver.ask("warm")
    for number in range(20):
        driver.ask([number, 1, 2])
    assert driver.peek("warm") == hit


def test_arc_turns_to_recent_prompts_when_those_come_back():
    driver = Driver(20, policy="arc")
    for number in [*range(10)] * 2:
        driver.ask(["old", number] if number % 2 else [number, "old"])
    hits = []
    for number in range(100, 140):
        driver.ask([number, 0])
        hits.append(driver.ask([number - 2, 0]))
    assert hits[:3] == [0, 0, 0]
    assert hits[-10:] == [2] * 10


def test_reuse_filter_stores_the_prefix_seen_often_enough():
    driver = Driver(100, store_threshold=3, history_chunks=100)
    assert [driver.ask(text) for text in ("abcd", "abcx", "abyy", "abcd", "abcd")] == [
        0,
        0,
        0,
        2,
        3,
    ]


def test_reuse_filter_counts_a_preempted_request_once():
    driver = Driver(100, store_threshold=2, history_chunks=100)
    context, _ = driver.begin("abcd")
    driver.managers[0].request_preempted(context)
    assert driver.begin("abcd", context)[1] == []


def test_reuse_tracker_is_bounded():
    driver = Driver(100, store_threshold=2, history_chunks=8)
    for text in ("abcd", "efgh", "ijkl", "abcd", "ijkl"):
        driver.ask(text)
        assert driver.cache.index.known_chunks - driver.cache.index.resident_chunks <= 8
    assert (driver.peek("abcd"), driver.peek("ijkl")) == (0, 4)


@pytest.mark.parametrize("kinds", HYBRIDS)
def test_prompt_longer_than_the_pool_keeps_a_resumable_part(kinds):
    driver = Driver(12, kinds)
    driver.ask(range(100))
    assert driver.peek(range(100)) == driver.cache.capacity_tokens >= 9


@pytest.mark.parametrize(("kind", "kept"), [(Kind.MAMBA, 2), (Kind.SLIDING_WINDOW, 6)])
def test_growing_answer_keeps_only_its_last_window(kind, kept):
    driver = Driver(1000, (kind, Kind.FULL))
    context, stores = driver.begin(range(5))
    sparse, dense = driver.managers
    for end in range(6, 60):
        driver.complete(stores)
        keys = keys_of(range(end))
        stores = dense.prepare_store(keys, range(end - 1, end), context)
        stores += sparse.prepare_store(
            keys, sparse.group.needed_blocks(end), context, lasting=False
        )
        assert stored_frames(driver.cache, 0) <= kept + 1
    driver.complete(stores)
    driver.finish(context)
    assert stored_frames(driver.cache, 0) == kept
    assert [driver.peek(range(end)) for end in (5, 58, 59)] == [5, 5, 59]
    assert len(runs_of(driver.cache)) == 1


def test_reset_publishes_no_store_from_before_it_and_reuses_no_busy_frame():
    driver = Driver(6)
    driver.ask("ab")
    reader, (manager,) = ReqContext("reader"), driver.managers
    loading = manager.prepare_load(keys_of("ab"), range(2), reader)
    writer, storing = driver.begin("cd")
    driver.cache.reset()
    check_cache(driver.cache)
    assert driver.cache.pool.free_count == 2
    driver.complete(storing)
    manager.complete_load(loading, reader)
    assert manager.prepare_store(keys_of("cde"), range(3), writer) == []
    for context in (reader, writer):
        driver.finish(context)
    assert (driver.peek("ab"), driver.peek("cd"), driver.cache.pool.free_count) == (0, 0, 6)
    check_idle_cache(driver.cache)


def test_failed_load_drops_its_blocks_but_spares_another_reader():
    driver = Driver(4)
    driver.ask("abcd")
    (manager,), contexts = driver.managers, [ReqContext("a"), ReqContext("b")]
    first, second = (manager.prepare_load(keys_of("abcd"), range(2, 4), c) for c in contexts)
    manager.complete_load(first, contexts[0], success=False)
    assert (driver.peek("abcd"), driver.cache.pool.free_count) == (2, 0)
    manager.complete_load(second, contexts[1])
    assert driver.cache.pool.free_count == 2


@pytest.mark.parametrize(("policy", "hits"), [("lru", 12801), ("arc", 12730), ("hazard", 12867)])
def test_hit_counts_on_a_fixed_trace(policy, hits):
    rng, driver = random.Random(0), Driver(300, policy=policy, history_chunks=5000)
    chats, total = [], 0
    for number in range(1500):
        if not chats or rng.random() < 0.4:
            chats.append(["system", "prompt"])
        chat = chats[max(len(chats) - 1 - int(rng.expovariate(0.1)), 0)]
        chat += [(number, n) for n in range(rng.randint(1, 8))]
        total += driver.ask(chat)
    assert total == hits


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow
def test_history_is_hidden_from_the_garbage_collector_and_freed_without_it(policy):
    def fill():
        driver = Driver(50, policy=policy, history_chunks=10_000)
        for number in range(2000):
            driver.ask([number // 2, number, "end"])
        return driver

    fill()
    gc.collect()
    objects, blocks = len(gc.get_objects()), sys.getallocatedblocks()
    gc.disable()
    try:
        driver = fill()
        never_visited = len(gc.get_objects(0))
    finally:
        gc.enable()
    gc.collect()
    assert len(runs_of(driver.cache)) > 2000
    if sys.version_info < (3, 14):  # It tracks every dict.
        assert len(gc.get_objects()) - objects < 300
        assert never_visited < 1000
    driver.ram.reset()
    gc.collect()  # It cannot reach the runs, but it empties the free lists.
    assert sys.getallocatedblocks() - blocks < 1000

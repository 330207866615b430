"""With `router_kv_events`, a router's index predicts the engine's hits."""

import random

import pytest
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from vllm_kv_offload_plugin.observe import routers

from ..routers import Dynamo, LlmD
from ..simulation.model import Script
from ..simulation.scripts import ask, image, text

REMOTE = {"enable_kv_events": True, "locality": "REMOTE"}


@pytest.fixture(params=[LlmD, Dynamo])
def routed(request, start):
    def routed(*groups, settings=None, **options):
        settings = {"router_kv_events": True, **(settings or {})}
        world = start(*groups, events=True, settings=settings, **options)
        world.scheduler.kv_event_publisher = router = request.param(8)
        return world, router

    return routed


def settle(world):
    world.timeline.pass_time(60)
    world.step(force=True)
    world.drain()


@pytest.mark.parametrize("groups", [["full"], ["mla"], ["mamba", "window", "full"]], ids=str)
def test_ram_and_a_remote_tier_are_known_after_a_reset_of_the_device(routed, groups):
    world, router = routed(*groups, tiers=[REMOTE])
    world.serve(ask(50))
    assert world.reset()
    settle(world)
    known = [router.overlap(text(50), [medium]) for medium in ("GPU", "CPU", "STORAGE")]
    assert known == [0, 48, 48]
    assert world.reset(connector=True)
    world.serve(ask(5))
    settle(world)
    assert router.overlap(text(50)) == 0


def test_block_is_known_until_its_last_holder_has_lost_it(routed):
    world, router = routed("full", tiers=[REMOTE, REMOTE])
    world.serve(ask(50))
    for store, left in zip(world.stores, (48, 0), strict=True):
        store.clear()
        settle(world)
        assert router.overlap(text(50), ["STORAGE"]) == left


@pytest.mark.parametrize("identity", range(3), ids=["plain", "salt", "lora"])
def test_keys_are_those_that_the_devices_own_events_give(routed, identity):
    world, router = routed("full")
    world.scheduler.max_num_encoder_input_tokens = 1000
    world.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
    images = [image("cat", 1, 3, 5), image("dog", 2, 14, 12), image("bird", 3, 27, 2)]
    world.serve(ask(50, identity=identity), images=images)
    on_device, in_ram = ({k for m, k in router.entries if m == medium} for medium in ("GPU", "CPU"))
    assert in_ram == on_device
    assert len(in_ram) == 6
    assert router.overlap(text(50)) == 0


def test_large_cache_is_announced_again_over_several_steps(routed, monkeypatch):
    monkeypatch.setattr(routers, "_BLOCKS_IN_A_STEP", 5)
    world, router = routed("full")
    for seed in range(4):
        world.serve(ask(50, seed))
    assert world.reset()
    world.step(force=True)
    assert sum(router.overlap(text(50, seed)) for seed in range(4)) == 48
    world.drain()
    assert [router.overlap(text(50, seed)) for seed in range(4)] == [48] * 4


@pytest.mark.parametrize("blocks_per_chunk", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_index_predicts_each_hit_while_ram_evicts(routed, seed, blocks_per_chunk):
    settings = {"blocks_per_chunk": blocks_per_chunk, "eviction_policy": "lru", "spill": False}
    world, router = routed("full", host_tokens=400, settings=settings)
    rng, prompts, hits = random.Random(seed), [[]], []
    for number in range(60):
        start = rng.choice(prompts[-12:])[: rng.randrange(100)]
        prompts.append(tokens := start + text(rng.randrange(1, 40), number))
        assert world.reset()
        settle(world)
        predicted, chunk = router.overlap(tokens[:-1]), 8 * blocks_per_chunk
        request = world.submit(str(number), Script(tokens, 1))
        world.drain()
        hits.append(world.hits[request])
        # Two chunks that part in the middle share a block, which is no hit on its own.
        assert hits[-1] == predicted // chunk * chunk
    assert any(hits)
    assert any(router.overlap(tokens) < len(tokens) - 16 for tokens in prompts), "no eviction"

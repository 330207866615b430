"""What a cache-aware router learns. The simulator checks RAM's view under every fault."""

import pytest
from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ..simulation.scripts import ask, text


def hashes(world):
    return [maybe_convert_block_hash(h) for h in [*world.requests.values()][-1].block_hashes]


def audit(world):
    world.timeline.pass_time(60)
    world.step(force=True)
    world.drain()


def test_there_are_none_unless_vllm_publishes_them(start):
    world = start("full", tiers=[{"enable_kv_events": True}])
    world.serve(ask(50))
    assert world.subscriber.events == []


def test_by_default_each_chunk_is_only_a_hash(start):
    world = start("full", events=True, tiers=[{}], settings={"blocks_per_chunk": 2})
    world.serve(ask(35))
    assert world.subscriber.events == [
        BlockStored([key], None, [], 0, None, "CPU", None, group_idx=0)
        for key in hashes(world)[1::2]
    ]


def test_self_describing_chunks_name_their_blocks_tokens_and_parent(start):
    settings = {"blocks_per_chunk": 2, "self_describing_kv_events": True}
    world = start("mamba", "window", "full", events=True, settings=settings)
    world.serve(ask(35, identity=2))
    keys, by_kind = hashes(world), {}
    for event in world.subscriber.events:
        fields = event.block_hashes, event.parent_block_hash, event.token_ids, event.block_size
        by_kind.setdefault(event.kv_cache_spec_kind, []).append((*fields, event.lora_name))
    assert by_kind == {
        "full_attention": [
            (keys[:2], None, text(16), 8, "lora"),
            (keys[2:4], keys[1], text(32)[16:], 8, "lora"),
        ],
        "mamba": [([keys[3]], keys[2], [], 8, "lora")],
        "sliding_window": [([keys[3]], None, [], 0, None)],
    }
    assert world.reset(connector=True)
    world.step(force=True)
    assert not world.subscriber.blocks["CPU"]


@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize(("record_tokens", "left"), [(0, 5), (32, 4)])
def test_storage_view_follows_what_others_evict(start, ranks, record_tokens, left):
    tier = {"enable_kv_events": True, "locality": "REMOTE", "tokens": record_tokens}
    world = start("full", events=True, tiers=[tier], **ranks)
    for _ in range(2):
        world.serve(ask(50))
    view, keys = world.subscriber.blocks["STORAGE"], [(0, key) for key in hashes(world)]
    assert view == dict.fromkeys(keys, 1)
    assert {e.locality for e in world.subscriber.events if e.medium == "STORAGE"} == {"REMOTE"}
    world.stores[0].popitem()  # One rank's last record.
    audit(world)
    assert list(view) == keys[:left]
    world.serve(ask(50))
    assert view == dict.fromkeys(keys, 1)


def test_tier_that_is_down_loses_nothing_in_the_view_and_new_weights_lose_all(start):
    world = start("full", events=True, tiers=[{"enable_kv_events": True}])
    world.serve(ask(50))
    world.fates["read"].append("refuse")
    audit(world)
    assert len(world.subscriber.blocks["STORAGE"]) == 6
    assert world.reset(connector=True)
    world.serve(ask(5))
    audit(world)
    assert not world.subscriber.blocks["STORAGE"]

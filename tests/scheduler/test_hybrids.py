"""Where a hybrid can resume: inside a chunk, and at the end of a long answer."""

import pytest
from vllm.v1.core.kv_cache_utils import get_group_id

from ..simulation.model import Script
from ..simulation.scenario import Group
from ..simulation.scripts import ask, next_turn, text


def fine_grained(start, **options):
    return start(Group("mamba", 16), Group("full", 16), match_unit=2, **options)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(("length", "hit"), [(13, 12), (31, 30), (32, 30), (33, 32), (71, 70)])
def test_prompt_reloads_to_its_last_match_unit(start, length, hit, checkpoints, async_scheduling):
    world = fine_grained(start, checkpoints=checkpoints, async_scheduling=async_scheduling)
    world.serve(ask(length))
    assert world.serve(ask(length)) == hit


def test_tail_serves_only_prompts_that_contain_all_of_it(start):
    world = fine_grained(start)
    first = ask(27)
    world.serve(first)
    assert world.serve(Script(first.tokens[:25] + text(9, "other"), 2), max_offload_tokens=0) == 16
    assert world.serve(next_turn(first, 40), max_offload_tokens=0) == 26
    assert world.serve(first, max_load_tokens=25) == 16


def test_tail_keeps_to_the_requests_limit_and_goes_in_a_reset(start):
    world = fine_grained(start)
    world.serve(ask(27), max_offload_tokens=25)
    assert world.serve(ask(27)) == 16
    assert world.reset(connector=True)
    assert world.serve(ask(27)) == 0


def test_tails_give_a_full_ram_back_to_whole_chunks(start):
    world = fine_grained(start, host_tokens=320)
    for seed in range(30):
        world.serve(ask(13, seed))
    assert world.serve(ask(13, 29)) == 12
    world.serve(ask(145))
    assert world.serve(ask(145)) == 144


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("span", [23, 30, 41])
@pytest.mark.parametrize("said", [49, 66, 67, 68, 83])
def test_answer_that_stops_between_two_batches_is_resumed(start, span, said, async_scheduling):
    groups = Group("window", 4, span=span), Group("full", 4)
    world = start(*groups, async_scheduling=async_scheduling)
    script = ask(10, output_tokens=140)
    request = world.submit("first", script)
    request.sampling_params.stop_token_ids = [script.tokens[10 + said - 1]]
    world.drain()
    length = request.num_tokens
    assert length > 30
    assert world.serve(Script(script.tokens[:length] + text(5), 1)) == (length - 1) // 4 * 4


@pytest.mark.parametrize("sparse", ["window", "mamba"])
def test_hit_is_whole_when_the_device_has_lost_one_group(start, sparse):
    """vLLM's `supports_divergent_local_hybrid_hits` would add nothing: RAM has both groups."""
    world = start(sparse, "full")
    world.serve(ask(100))
    blocks = [block for block in world.pool.blocks if block.block_hash]
    world.pool.evict_blocks({b.block_id for b in blocks if get_group_id(b.block_hash) == 0})
    request = world.submit("again", ask(100))
    world.drain()
    assert world.hits[request] == 96


@pytest.mark.parametrize("sparse", ["window", "mamba"])
def test_full_ram_learns_where_a_template_rewrites_the_prompt(start, sparse):
    world = start(sparse, "full", host_tokens=500, settings={"eviction_policy": "lru"})
    hits = []
    for chat in range(20):
        first = ask(60, chat)
        world.serve(first)
        hits.append(world.serve(Script(first.tokens[:50] + text(30, f"more {chat}"), 2)))
    assert (hits[0], hits[-1]) == (0, 48)
